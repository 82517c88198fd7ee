"""Faster R-CNN with a ResNet and a feature pyramid, in fixed shapes, with torchvision's weights and results."""
