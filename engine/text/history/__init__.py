"""From the messages that a client sent to the turns that its template can take."""
