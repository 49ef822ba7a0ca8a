"""Max and average pooling over time, images and volumes."""
