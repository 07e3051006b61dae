_target_: qat.tasks.language_model.LanguageModeling
