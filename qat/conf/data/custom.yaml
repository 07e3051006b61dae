# Your own LightningDataModule. Other keys here are its arguments.
_target_: ???
