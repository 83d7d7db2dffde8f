package server

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/nodekit/nodekit/internal/writable"
)

// A certificateSource supplies the serving certificate.
type certificateSource interface {
	// start comes before any call of current.
	start(ctx context.Context) (stop func(), err error)
	// current returns nil while there is no certificate.
	current(ctx context.Context) *tls.Certificate
}

func newCertificateSource(nodeName string, opts Options) (certificateSource, error) {
	config := opts.Config
	switch {
	case (config.TLSCertFile == "") != (config.TLSPrivateKeyFile == ""):
		return nil, errors.New("tlsCertFile and tlsPrivateKeyFile must be set together")
	case config.ServerTLSBootstrap:
		return newIssuedCertificate(nodeName, opts)
	case config.TLSCertFile != "":
		files, err := newReloaded(parseKeyPair, config.TLSCertFile, config.TLSPrivateKeyFile)
		if err != nil {
			return nil, fmt.Errorf("tlsCertFile and tlsPrivateKeyFile: %w", err)
		}
		return fileCertificate{files}, nil
	default:
		return &selfSignedCertificate{host: nodeName, dir: opts.CertDir}, nil
	}
}

func parseKeyPair(files [][]byte) (*tls.Certificate, error) {
	pair, err := tls.X509KeyPair(files[0], files[1])
	return &pair, err
}

type fileCertificate struct{ files *reloaded[tls.Certificate] }

func (fileCertificate) start(context.Context) (func(), error) { return func() {}, nil }

func (f fileCertificate) current(ctx context.Context) *tls.Certificate { return f.files.get(ctx) }

// selfSignedCertificate uses the kubelet's files, which some installers fill
// with a certificate of their own.
type selfSignedCertificate struct {
	host, dir string

	mu    sync.Mutex
	files *reloaded[tls.Certificate]
}

func (s *selfSignedCertificate) start(context.Context) (func(), error) {
	files, err := s.loadOrMake()
	s.files = files
	return func() {}, err
}

// check returns why start would fail, and changes nothing.
func (s *selfSignedCertificate) check() error {
	if s.dir == "" || s.load() != nil {
		return nil
	}
	return writable.Dir(s.dir)
}

func (s *selfSignedCertificate) paths() (certFile, keyFile string) {
	return filepath.Join(s.dir, "kubelet.crt"), filepath.Join(s.dir, "kubelet.key")
}

// load returns nil if a certificate must be made.
func (s *selfSignedCertificate) load() *reloaded[tls.Certificate] {
	if s.dir == "" {
		return nil
	}
	certFile, keyFile := s.paths()
	// A pair that is damaged or half written is of no use to anyone.
	files, err := newReloaded(parseKeyPair, certFile, keyFile)
	if err != nil || s.dueForRenewal(files.value.Leaf) {
		return nil
	}
	return files
}

func (s *selfSignedCertificate) loadOrMake() (*reloaded[tls.Certificate], error) {
	if files := s.load(); files != nil {
		return files, nil
	}
	certFile, keyFile := s.paths()
	certPEM, keyPEM, err := certutil.GenerateSelfSignedCertKey(s.host, nil, nil)
	if err != nil {
		return nil, err
	}
	if s.dir == "" {
		pair, err := parseKeyPair([][]byte{certPEM, keyPEM})
		return &reloaded[tls.Certificate]{value: pair}, err
	}
	if err := errors.Join(keyutil.WriteKey(keyFile, keyPEM), certutil.WriteCert(certFile, certPEM)); err != nil {
		return nil, err
	}
	return newReloaded(parseKeyPair, certFile, keyFile)
}

// dueForRenewal recognises an invalid certificate of this node or a kubelet, by the
// name that client-go gives it. An installer's is the installer's to renew, and its
// key must not be lost.
func (s *selfSignedCertificate) dueForRenewal(leaf *x509.Certificate) bool {
	isValid := time.Now().After(leaf.NotBefore) && time.Now().Before(leaf.NotAfter)
	return !isValid && strings.HasPrefix(leaf.Subject.CommonName, s.host+"@")
}

// current makes a new certificate once the old is invalid, as when a machine that booted
// in 1970 has had its clock set.
func (s *selfSignedCertificate) current(ctx context.Context) *tls.Certificate {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dueForRenewal(s.files.get(ctx).Leaf) {
		if files, err := s.loadOrMake(); err != nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not renew the self-signed certificate")
		} else {
			s.files = files
		}
	}
	return s.files.get(ctx)
}
