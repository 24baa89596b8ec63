"""Running on a Ray cluster. Only `connection` may be imported without the `ray` extra."""
