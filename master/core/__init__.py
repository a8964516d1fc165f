"""The master's state machine: messages and the time go in, messages to send and a time to wake come out."""
