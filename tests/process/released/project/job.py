import os
import sys

print("trained with", os.environ.get("PART"), *sys.argv[1:])
sys.exit(os.environ.get("PART") == "b" and not os.path.exists("mended"))
