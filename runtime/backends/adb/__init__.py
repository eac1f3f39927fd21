"""An Android phone, through adb and the QAIRT SDK's qnn-net-run."""
