"""Each framework's own parser, as the oracle for perfmodel's reader of its configs."""
