"""From a fitted reflectivity to multistatic data and posterior samples."""
