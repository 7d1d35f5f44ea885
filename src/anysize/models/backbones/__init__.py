"""Backbones, which compute feature maps from images."""
