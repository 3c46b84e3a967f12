"""echo_client.py ADDRESS WORD... sends each word, and prints its echo."""

import os
import sys

import verbline

if len(sys.argv) < 3:
    sys.exit(__doc__)
with verbline.connect(sys.argv[1]) as conn:
    for word in sys.argv[2:]:
        conn.send(os.fsencode(word))
        print(f"{conn.recv(timeout=5)!r} via {conn.path}")
