"""What a photo's file says about it, apart from its pixels."""
