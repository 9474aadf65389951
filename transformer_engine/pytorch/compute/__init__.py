"""The norm, linear map and activation that the fused modules share. None knows of autograd."""
