"""What a trained model is on disk: its card, weights and progress."""
