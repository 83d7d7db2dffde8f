package apiclient

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"path/filepath"

	"github.com/go-logr/logr"
	certificates "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/certificate"

	"github.com/nodekit/nodekit/internal/csrclient"
	"github.com/nodekit/nodekit/internal/writable"
)

// pairName starts the names of the certificate files.
const pairName = "kubelet-client"

// checkFiles returns the error that maintain would begin with.
func (id *identity) checkFiles() error {
	if !id.bootstrapping {
		return nil
	}
	if err := writable.Dir(filepath.Dir(id.opts.Kubeconfig)); err != nil {
		return fmt.Errorf("write kubeconfig %s: %w", id.opts.Kubeconfig, err)
	}
	return nil
}

// maintain runs client-go's certificate manager until ctx ends or, without
// rotation, until there is a certificate. Requests made with own present it.
func (id *identity) maintain(ctx context.Context, own *rest.Config) error {
	log := logr.FromContextOrDiscard(ctx).WithName("apiclient")
	ctx, cancel := context.WithCancel(logr.NewContext(ctx, log))
	defer cancel()

	if id.bootstrapping {
		pemFile, err := filepath.Abs(id.pemFile())
		if err == nil {
			err = writeKubeconfig(id.opts.Kubeconfig, id.server, pemFile)
		}
		if err != nil {
			return fmt.Errorf("write kubeconfig %s: %w", id.opts.Kubeconfig, err)
		}
	}
	if !id.opts.RotateCertificates && id.cert.Load() != nil {
		return nil
	}
	if id.cert.Load() == nil {
		log.Info("Requesting a client certificate; API requests wait until it is approved and issued")
	}
	if !id.opts.RotateCertificates {
		go func() {
			select {
			case <-id.issued:
				cancel()
			case <-ctx.Done():
			}
		}()
	}
	for ctx.Err() == nil {
		if err := id.manageUntilClockJumps(ctx, own); err != nil {
			return fmt.Errorf("client certificate in %s: %w", id.opts.CertDir, err)
		}
	}
	return nil
}

// manageUntilClockJumps runs one manager, for as long as it keeps time.
func (id *identity) manageUntilClockJumps(ctx context.Context, own *rest.Config) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	files, err := certificate.NewFileStoreWithLogger(logr.FromContextOrDiscard(ctx).V(2), pairName, id.opts.CertDir, id.opts.CertDir, "", "")
	if err != nil {
		return err
	}
	manager, err := id.newManager(ctx, own, files)
	if err != nil {
		return err
	}
	if cert := manager.Current(); cert != nil {
		id.use(cert)
	}
	manager.Start()
	_ = csrclient.AwaitOversleep(ctx, files) // The caller looks at ctx.
	return nil
}

func (id *identity) newManager(ctx context.Context, own *rest.Config, files certificate.Store) (certificate.Manager, error) {
	log := logr.FromContextOrDiscard(ctx)
	config := &certificate.Config{
		Ctx:  &ctx,
		Name: "client certificate",
		Template: &x509.CertificateRequest{
			Subject: pkix.Name{CommonName: "system:node:" + id.nodeName, Organization: []string{"system:nodes"}},
		},
		SignerName:              certificates.KubeAPIServerClientKubeletSignerName,
		GetUsages:               certificate.DefaultKubeletClientGetUsages,
		CertificateStore:        &store{csrclient.IgnoreDamage(log, files), id, log},
		CertificateRenewFailure: &id.failures,
		ClientsetFn: func(current *tls.Certificate) (kubernetes.Interface, error) {
			if current != nil {
				return csrclient.New(own)
			}
			return id.bootstrapClient()
		},
	}
	// The manager copies a kubeconfig's certificate to its store and renews it at
	// once. That is how "kubeadm init" moves a node to rotating certificates.
	if initial := rest.CopyConfig(id.server); !id.bootstrapping && valid(certificateOf(initial)) {
		if err := rest.LoadTLSFiles(initial); err != nil {
			return nil, err
		}
		config.BootstrapCertificatePEM, config.BootstrapKeyPEM = initial.CertData, initial.KeyData
	}
	return certificate.NewManager(config)
}

// bootstrapClient is for a node without a valid certificate. It reads the file
// each time, so that an operator can supply a fresh token without a restart.
func (id *identity) bootstrapClient() (kubernetes.Interface, error) {
	if id.opts.BootstrapKubeconfig == "" {
		return csrclient.New(id.server)
	}
	config, err := loadKubeconfig(id.opts.BootstrapKubeconfig)
	if err != nil {
		if !id.bootstrapping && certificateOf(id.server) == nil {
			return csrclient.New(id.server) // it has a token or a plugin
		}
		return nil, err
	}
	config.Dial = id.server.Dial
	return csrclient.New(config)
}

// store tells the identity of each new certificate, which the manager doesn't.
type store struct {
	certificate.Store
	identity *identity
	log      logr.Logger
}

func (s *store) Update(certPEM, keyPEM []byte) (*tls.Certificate, error) {
	cert, err := s.Store.Update(certPEM, keyPEM)
	if err != nil {
		return nil, err
	}
	s.log.Info("Using a new client certificate", "expires", cert.Leaf.NotAfter)
	s.identity.use(cert)
	return cert, nil
}
