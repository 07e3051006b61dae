"""The LightningModules, data modules and small models that recipes use."""
