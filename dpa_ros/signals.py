"""The signals that ask a node to end."""

import signal

# A dropped ssh connection sends SIGHUP. nohup ignores it on purpose, and that choice stands.
_HANG_UP = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_HANG_UP)
