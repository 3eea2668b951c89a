"""Why a run died, or whether its speed is normal: a log beside the prediction."""
