"""The U-Net, its checkpoints and its back ends. Nothing here is specific to ultrasound."""
