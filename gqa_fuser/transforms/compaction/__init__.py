"""`--padding compact`: move each row's unpadded tokens to its front for the layers, and back after them."""
