"""This program hands the mail on its standard input to a mail server.

It is a process so that it can be ended, whether it is a name server or a mail server that hangs.
"""

import contextlib
import json
import smtplib
import ssl
import sys
from pathlib import Path

from slacktide_rm.config.notify import MailServer


def send(server: MailServer, sender: str, recipients: list[str], mail: bytes) -> None:
    link = (
        smtplib.SMTP_SSL(server.host, server.port, context=ssl.create_default_context())
        if server.encryption == "tls"
        else smtplib.SMTP(server.host, server.port)
    )
    if server.encryption == "starttls":
        link.starttls(context=ssl.create_default_context())
    if server.login:
        link.login(server.login, Path(server.password_file).read_text("utf-8-sig").strip("\r\n"))
    if refused := link.sendmail(sender, recipients, mail.replace(b"\n", b"\r\n")):
        print(f"the mail server refused {refused}", file=sys.stderr)
    # It has the mail now, and must not get it again.
    with contextlib.suppress(OSError):
        link.quit()


if __name__ == "__main__":
    try:
        fields, sender, recipients = json.loads(sys.argv[1])
        send(MailServer(*fields), sender, recipients, sys.stdin.buffer.read())
    except UnicodeError:
        sys.exit("the login and the password must be ASCII")
    except OSError as error:
        sys.exit(f"{type(error).__name__}: {error}")
