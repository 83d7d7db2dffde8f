package certs

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"

	"k8s.io/apimachinery/pkg/types"
)

type privateKey struct {
	crypto.Signer
	// pem has it in PKCS #8.
	pem []byte
}

func newPrivateKey(keyType string) (*privateKey, error) {
	var signer crypto.Signer
	var err error
	switch keyType {
	case "RSA3072":
		signer, err = rsa.GenerateKey(rand.Reader, 3072)
	case "RSA4096":
		signer, err = rsa.GenerateKey(rand.Reader, 4096)
	case "ECDSAP256":
		signer, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case "ECDSAP384":
		signer, err = ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	case "ECDSAP521":
		signer, err = ecdsa.GenerateKey(elliptic.P521(), rand.Reader)
	case "ED25519":
		_, signer, err = ed25519.GenerateKey(rand.Reader)
	default:
		err = fmt.Errorf("podCertificate.keyType: %q is unknown", keyType)
	}
	if err != nil {
		return nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(signer)
	if err != nil {
		return nil, err
	}
	return &privateKey{signer, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})}, nil
}

// prove puts the public key into the spec of a request, with proof of the private one.
// Version v1 takes an empty certificate request. The earlier ones take a signature of the
// pod's UID, and only some servers of v1beta1 know the other way too.
func (k *privateKey) prove(spec map[string]any, version string, pod types.UID) error {
	const stub, publicKey, signature = "stubPKCS10Request", "pkixPublicKey", "proofOfPossession"
	for _, field := range []string{stub, publicKey, signature} {
		delete(spec, field) // A server warns of a field that it doesn't know, even an empty one.
	}
	encode := base64.StdEncoding.EncodeToString
	if version == "v1" {
		request, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, k.Signer)
		spec[stub] = encode(request)
		return err
	}

	public, err := x509.MarshalPKIXPublicKey(k.Public())
	if err != nil {
		return err
	}
	proof, err := crypto.SignMessage(k.Signer, rand.Reader, []byte(pod), k.signerOptions())
	spec[publicKey], spec[signature] = encode(public), encode(proof)
	return err
}

func (k *privateKey) signerOptions() crypto.SignerOpts {
	switch k.Signer.(type) {
	case *rsa.PrivateKey:
		return &rsa.PSSOptions{Hash: crypto.SHA256}
	case ed25519.PrivateKey:
		return crypto.Hash(0) // It signs the message itself.
	default:
		return crypto.SHA256
	}
}

func (k *privateKey) isCertifiedBy(der []byte) bool {
	certificate, err := x509.ParseCertificate(der)
	// Every public key of the standard library has that method.
	return err == nil && k.Public().(interface{ Equal(crypto.PublicKey) bool }).Equal(certificate.PublicKey)
}
