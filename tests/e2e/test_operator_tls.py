"""A server with the operator's certificates instead of its own authority."""

import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

CONFIG = '[tls]\ncertificate = "chain.pem"\nkey = "key.pem"\nauthority = "root.pem"\n'
PEM = serialization.Encoding.PEM


def issue(subject, issuer=None, *, host=None, days=30):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)])
    signer, issuer_name = (issuer[0], issuer[1].subject) if issuer else (key, name)
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days)
    start = end - datetime.timedelta(90)
    draft = x509.CertificateBuilder(issuer_name, name, key.public_key(), 1, start, end)
    if host:
        draft = draft.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), False)
    else:
        draft = draft.add_extension(x509.BasicConstraints(True, None), True)
    return key, draft.sign(signer, hashes.SHA256())


def install(folder, root, key, *chain):
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "root.pem").write_bytes(root[1].public_bytes(PEM))
    (folder / "key.pem").write_bytes(key.private_bytes(PEM, *plain))
    (folder / "chain.pem").write_bytes(b"".join(link[1].public_bytes(PEM) for link in chain))


def test_users_and_nodes_join_and_stay_through_a_renewal_but_not_for_another_name(cluster):
    root = issue("root")
    middle = issue("middle", root)

    def serve_as(host):
        server = issue("head", middle, host=host)
        install(cluster.folder, root, server[0], server, middle)
        if cluster.server:
            cluster.server.kill()
            cluster.server.wait()
        cluster.start_server()

    cluster.config.write_text(CONFIG)
    serve_as("head.lab.example")
    cluster.start_agent("n1", 1, "--join", cluster.cli("invite", "node").stdout.strip())
    cluster.login("ana").close()
    ana = cluster.folder / "ana"

    serve_as("head.lab.example")
    cluster.wait_for_node("n1")
    assert cluster.json("nodes", home=ana)[0]["name"] == "n1"

    serve_as("other.lab.example")
    assert "certificate differs" in cluster.cli("nodes", home=ana, status=1).stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("key", "is not the key"),
        ("expired", "is valid only from"),
        ("gap", "put intermediates"),
        ("wildcard", "wildcard"),
    ],
)
def test_certificates_that_no_client_could_accept_are_refused_at_the_start(cluster, fault, cause):
    root = issue("root")
    middle = issue("middle", root)
    host = "*.lab.example" if fault == "wildcard" else "head.lab.example"
    server = issue("head", middle, host=host, days=-1 if fault == "expired" else 30)
    chain = [server] if fault == "gap" else [server, middle]
    install(cluster.folder, root, root[0] if fault == "key" else server[0], *chain)
    cluster.config.write_text(CONFIG)

    flags = ("--listen", "127.0.0.1:0", "--config", cluster.config)
    assert cause in cluster.cli("server", *flags, status=2).stderr
