"""The operators in plain torch, for any device. The other back ends are tested against them."""
