package server_test

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func (r *rig) served() *x509.Certificate {
	r.t.Helper()
	conn, err := r.dial()
	check.Must(r.t, err)
	return conn.ConnectionState().PeerCertificates[0]
}

func (r *rig) expectServed(when, commonName string) {
	r.t.Helper()
	if got := r.served().Subject.CommonName; got != commonName {
		r.t.Errorf("%s: the certificate is %q, want %q", when, got, commonName)
	}
}

func TestReplacedCertificateServesTheNextConnection(t *testing.T) {
	r := newRig(t).start()
	config := r.options.Config
	r.expectServed("at first", "first")
	r.write("serving", issue(t, r.ca, pkix.Name{CommonName: "second"}))
	r.expectServed("rewritten in place", "second")

	certFile, keyFile := r.write("staged", issue(t, r.ca, pkix.Name{CommonName: "third"}))
	check.Must(t, os.Rename(certFile, config.TLSCertFile))
	r.expectServed("with the old key", "second")
	check.Must(t, os.Remove(config.TLSPrivateKeyFile))
	r.expectServed("with no key", "second")
	check.Must(t, os.Symlink(keyFile, config.TLSPrivateKeyFile))
	r.expectServed("with a link to the new key", "third")
}

func TestSelfSignedCertificate(t *testing.T) {
	r := newRig(t)
	r.options.Config.TLSCertFile, r.options.Config.TLSPrivateKeyFile, r.options.CertDir = "", "", filepath.Join(r.dir, "pki")
	restart := func() *x509.Certificate {
		defer r.start().stop()
		return r.served()
	}
	first := restart()
	check.Must(t, first.VerifyHostname("node-1"))
	keyFile := filepath.Join(r.options.CertDir, "kubelet.key")
	if info, err := os.Stat(keyFile); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the key is %v, %v; want mode 0600", info, err)
	}
	if !restart().Equal(first) {
		t.Error("it changed at a restart")
	}
	check.Must(t, os.Truncate(keyFile, 10))
	if restart().Equal(first) {
		t.Error("it was kept without its key")
	}
}

func TestOnlyAnExpiredCertificateThatANodeMadeIsReplaced(t *testing.T) {
	for commonName, wantKept := range map[string]bool{"node-1@1700000000": false, "an installer's": true} {
		r := newRig(t)
		r.options.Config.TLSCertFile, r.options.Config.TLSPrivateKeyFile, r.options.CertDir = "", "", r.dir
		pair := issue(t, r.ca, pkix.Name{CommonName: commonName})
		pair.Leaf.NotAfter = time.Now().Add(-time.Second)
		der, err := x509.CreateCertificate(rand.Reader, pair.Leaf, r.ca.Leaf, pair.Leaf.PublicKey, r.ca.PrivateKey)
		check.Must(t, err)
		pair.Leaf, err = x509.ParseCertificate(der)
		check.Must(t, err)
		r.write("kubelet", pair)
		if kept := r.start().served().Equal(pair.Leaf); kept != wantKept {
			t.Errorf("%s: kept is %v, want %v", commonName, kept, wantKept)
		}
	}
}

func TestIssuedCertificateWithoutAnAPIServer(t *testing.T) {
	r := newRig(t)
	config := r.options.Config
	config.TLSCertFile, config.TLSPrivateKeyFile, config.ServerTLSBootstrap, r.options.CertDir = "", "", true, r.dir
	r.options.API, config.Authentication.Anonymous.Enabled, config.Authorization.Mode = nil, new(true), kubeletconfig.KubeletAuthorizationModeAlwaysAllow
	current := filepath.Join(r.dir, "kubelet-server-current.pem")
	dated := filepath.Join(r.dir, "kubelet-server-2026-01-02-15-04-05.pem")
	check.Must(t, errors.Join(os.WriteFile(dated, slices.Concat(encode(t, issue(t, r.ca, pkix.Name{CommonName: "issued"}))), 0o600), os.Symlink(dated, current)))
	r.start()
	r.expectServed("from the kubelet's file", "issued")
	r.expect("", "GET /metrics", http.StatusOK, "\nkubelet_certificate_manager_server_ttl_seconds 3")
	r.stop()

	check.Must(t, os.Truncate(dated, 10))
	r.start()
	if _, err := r.dial(); err == nil {
		t.Error("a handshake succeeded with no certificate")
	}
	r.expect("", "GET http://"+healthzAddress+"/healthz", http.StatusOK, "ok")
	if _, err := os.Stat(current + ".damaged"); err != nil {
		t.Errorf("the damaged file was not set aside: %v", err)
	}
	r.stop()

	// This pair stands in until one is issued, and is not the server's to set aside.
	config.TLSCertFile, config.TLSPrivateKeyFile = dated, dated
	r.start()
	r.expect("", "GET http://"+healthzAddress+"/healthz", http.StatusOK, "ok")
}

func TestTLSSettings(t *testing.T) {
	const suite = tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384
	handshake := func(r *rig, maxVersion uint16) (tls.ConnectionState, error) {
		raw, err := r.ports[httpsAddress].Dial()
		check.Must(t, err)
		defer raw.Close()
		conn := tls.Client(raw, &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS10, MaxVersion: maxVersion})
		err = conn.Handshake()
		return conn.ConnectionState(), err
	}
	r := newRig(t)
	r.options.Config.TLSCipherSuites, r.options.Config.TLSCurvePreferences = []string{tls.CipherSuiteName(suite)}, []int32{int32(tls.CurveP256)}
	if state, err := handshake(r.start(), tls.VersionTLS12); state.CipherSuite != suite || state.CurveID != tls.CurveP256 {
		t.Errorf("got %s with %v, %v", tls.CipherSuiteName(state.CipherSuite), state.CurveID, err)
	}
	if _, err := handshake(newRig(t).start(), tls.VersionTLS11); err == nil {
		t.Error("TLS 1.1 is accepted by default")
	}
	r = newRig(t)
	r.options.Config.TLSMinVersion = "VersionTLS13"
	if _, err := handshake(r.start(), tls.VersionTLS12); err == nil {
		t.Error("TLS 1.2 is accepted below tlsMinVersion")
	}
}

func TestSelfSignedCertificateIsReplacedOnceItExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.options.Config.TLSCertFile, r.options.Config.TLSPrivateKeyFile = "", ""
		defer r.start().stop()
		time.Sleep(time.Until(r.served().NotAfter) + time.Hour)
		if expires := r.served().NotAfter; expires.Before(time.Now()) {
			t.Errorf("the certificate expired at %v", expires)
		}
	})
}
