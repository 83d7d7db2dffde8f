package server

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math"
	"slices"

	kubeletconfig "k8s.io/kubelet/config/v1beta1"
)

func newTLSConfig(config *kubeletconfig.KubeletConfiguration, source certificateSource, clientCAs *reloaded[x509.CertPool]) (*tls.Config, error) {
	base := &tls.Config{
		NextProtos: []string{"h2", "http/1.1"},
		// A resumed session would go on under a certificate that has been replaced.
		SessionTicketsDisabled: true,
		// With no Certificates, this is asked even if the client sends no server name.
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if certificate := source.current(hello.Context()); certificate != nil {
				return certificate, nil
			}
			return nil, errors.New("no serving certificate has been issued")
		},
	}
	var err error
	if base.MinVersion, err = tlsVersion(config.TLSMinVersion); err != nil {
		return nil, err
	}
	if base.CipherSuites, err = cipherSuites(config.TLSCipherSuites); err != nil {
		return nil, err
	}
	if base.CurvePreferences, err = curves(config.TLSCurvePreferences); err != nil {
		return nil, err
	}
	if len(base.CipherSuites) > 0 && !slices.ContainsFunc(base.CipherSuites, requiredByHTTP2) && base.MinVersion < tls.VersionTLS13 {
		base.NextProtos = []string{"http/1.1"}
	}
	if clientCAs != nil {
		// The authenticator verifies. The pool only helps a client to choose a certificate.
		base.ClientAuth = tls.RequestClientCert
	}
	outer := &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if clientCAs == nil {
			return base, nil
		}
		config := base.Clone()
		config.ClientCAs = clientCAs.get(hello.Context())
		return config, nil
	}}
	return outer, nil
}

func requiredByHTTP2(suite uint16) bool {
	return suite == tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 || suite == tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
}

func tlsVersion(name string) (uint16, error) {
	switch name {
	case "VersionTLS10":
		return tls.VersionTLS10, nil
	case "VersionTLS11":
		return tls.VersionTLS11, nil
	case "VersionTLS12", "":
		return tls.VersionTLS12, nil
	case "VersionTLS13":
		return tls.VersionTLS13, nil
	}
	return 0, fmt.Errorf("tlsMinVersion is %q, but must be one of VersionTLS10 to VersionTLS13", name)
}

func cipherSuites(names []string) (ids []uint16, err error) {
	known := map[string]uint16{ // older names, which hardening guides still give
		"TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305":   tls.TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
		"TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305": tls.TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
	}
	for _, suite := range slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites()) {
		known[suite.Name] = suite.ID
	}
	for i, name := range names {
		id, ok := known[name]
		if !ok {
			return nil, fmt.Errorf("tlsCipherSuites[%d]: unknown cipher suite %q", i, name)
		}
		ids = append(ids, id)
	}
	return ids, nil
}

func curves(numbers []int32) (ids []tls.CurveID, err error) {
	for i, number := range numbers {
		// A curve that crypto/tls doesn't know has only its number for a name.
		id := tls.CurveID(number)
		if number < 0 || number > math.MaxUint16 || id.String() == fmt.Sprintf("CurveID(%d)", number) {
			return nil, fmt.Errorf("tlsCurvePreferences[%d]: unknown key exchange %d", i, number)
		}
		ids = append(ids, id)
	}
	return ids, nil
}
