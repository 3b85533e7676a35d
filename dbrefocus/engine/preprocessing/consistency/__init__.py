"""Checks that a frame agrees with its acquisition, using laws that need no model of the scene."""
