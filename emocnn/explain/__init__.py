"""Attribution of a prediction to features, time segments and prosody."""
