"""The operators in plain torch. They run on any device, and the other back ends must equal them."""
