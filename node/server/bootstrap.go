package server

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net"
	"os"
	"slices"
	"sync"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/certificate"

	"github.com/nodekit/nodekit/internal/csrclient"
)

// issuedCertificate is requested from the cluster, and kept in the kubelet's files.
type issuedCertificate struct {
	nodeName string
	opts     Options

	failures prometheus.Counter
	ages     prometheus.Histogram

	mu      sync.Mutex
	manager certificate.Manager
}

func newIssuedCertificate(nodeName string, opts Options) (*issuedCertificate, error) {
	if opts.CertDir == "" {
		return nil, errors.New("serverTLSBootstrap needs Options.CertDir")
	}
	if opts.API != nil && opts.Node == nil {
		return nil, errors.New("serverTLSBootstrap needs Options.Node, for the addresses")
	}
	const hour, day = 3600, 24 * 3600
	return &issuedCertificate{
		nodeName: nodeName,
		opts:     opts,
		failures: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kubelet_server_expiration_renew_errors",
			Help: "Requests for a serving certificate that have failed.",
		}),
		ages: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "kubelet_certificate_manager_server_rotation_seconds",
			Help:    "The age of each serving certificate when it was replaced.",
			Buckets: []float64{60, hour, 4 * hour, day, 7 * day, 30 * day, 90 * day, 180 * day, 360 * day, 4 * 360 * day},
		}),
	}, nil
}

// start runs a manager, and replaces it if a jump of the clock would make it late.
func (c *issuedCertificate) start(ctx context.Context) (func(), error) {
	dir, config, logger := c.opts.CertDir, c.opts.Config, logr.FromContextOrDiscard(ctx)
	store, err := certificate.NewFileStoreWithLogger(logger, "kubelet-server", dir, dir, config.TLSCertFile, config.TLSPrivateKeyFile)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	if err := c.replaceManager(ctx, store); err != nil {
		cancel()
		return nil, err
	}
	var watching sync.WaitGroup
	watching.Go(func() {
		for csrclient.AwaitOversleep(ctx, store) == nil {
			if err := c.replaceManager(ctx, store); err != nil {
				logger.Error(err, "Could not judge the serving certificate by the new time")
			}
		}
	})
	return func() {
		cancel()
		watching.Wait()
	}, nil
}

// replaceManager starts a manager that runs until ctx ends, and stops the last one.
func (c *issuedCertificate) replaceManager(ctx context.Context, store certificate.FileStore) error {
	logger := logr.FromContextOrDiscard(ctx)
	// The store would not replace a file that is no link.
	if _, err := store.Current(); err != nil && os.Rename(store.CurrentPath(), store.CurrentPath()+".damaged") == nil {
		logger.Error(err, "Set aside a damaged serving certificate", "path", store.CurrentPath())
	}
	managerConfig := &certificate.Config{
		GetTemplate:      func() *x509.CertificateRequest { return servingRequest(c.nodeName, c.opts.Node().Status.Addresses) },
		SignerName:       certificatesv1.KubeletServingSignerName,
		GetUsages:        certificate.DefaultKubeletServingGetUsages,
		CertificateStore: csrclient.IgnoreDamage(logger, store),
		Ctx:              &ctx,

		CertificateRenewFailure: c.failures,
		CertificateRotation:     c.ages,
	}
	if c.opts.API != nil {
		managerConfig.ClientsetFn = func(*tls.Certificate) (kubernetes.Interface, error) {
			return csrclient.New(c.opts.API)
		}
	}
	manager, err := certificate.NewManager(managerConfig)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.manager != nil {
		c.manager.Stop()
	}
	c.manager = manager
	manager.Start()
	return nil
}

func (c *issuedCertificate) current(context.Context) *tls.Certificate {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.manager.Current()
}

// servingRequest describes the certificate for a node with these addresses. It
// is nil until there is an IP address, which clients will want to find in it.
func servingRequest(nodeName string, addresses []v1.NodeAddress) *x509.CertificateRequest {
	var names []string
	for _, address := range addresses {
		names = append(names, address.Address)
	}
	// The manager asks again whenever the request differs, so order must not matter.
	slices.Sort(names)
	request := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:" + nodeName, Organization: []string{"system:nodes"}}}
	for _, name := range slices.Compact(names) {
		if ip := net.ParseIP(name); ip != nil {
			request.IPAddresses = append(request.IPAddresses, ip)
		} else if name != "" {
			request.DNSNames = append(request.DNSNames, name)
		}
	}
	if len(request.IPAddresses) == 0 {
		return nil
	}
	return request
}
