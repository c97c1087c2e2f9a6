"""`foveal preview`: one HTML page about a store, a run or scored photos."""
