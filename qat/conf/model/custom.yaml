# Your own nn.Module or LightningModule. Other keys here are its arguments.
_target_: ???
