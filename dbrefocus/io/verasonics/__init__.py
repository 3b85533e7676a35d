"""Verasonics workspaces: their structs, their sequence and their files."""
