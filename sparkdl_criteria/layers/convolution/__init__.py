"""Convolution over time, images and volumes."""
