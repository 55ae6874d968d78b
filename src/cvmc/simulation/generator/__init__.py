"""Controls from the generator: record a simulator's draws, and predict its values from them."""
