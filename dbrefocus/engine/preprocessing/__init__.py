"""Model-free analysis of one frame: its noise, pulse, artefacts and consistency."""
