# For a LightningModule that has its own data loaders.
{}
