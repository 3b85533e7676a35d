"""Directional interpolation, which makes the ray operator fast on large arrays.

An image is partitioned into *slabs* (depth ranges), and each slab into narrow *patches*. Within a
patch, every element's path is interpolated from those of a few *skeleton elements*. `partition`
chooses the slabs and patches, `nodes` fits the interpolation, and `operator` applies it.
"""
