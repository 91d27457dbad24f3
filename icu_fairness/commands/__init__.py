"""The implementation of each command, on top of the pipeline's stages."""
