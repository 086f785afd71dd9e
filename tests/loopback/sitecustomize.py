"""With this folder on PYTHONPATH, Python's sockets reach only loopback, in child processes too."""

import sys

_LOOPBACK = {"127.0.0.1", "::1", "localhost", "", None}


def refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in _LOOPBACK:
        raise PermissionError(f"only the loopback interface may be reached, not {host}")


sys.addaudithook(refuse_other_hosts)
