package apiclient

import (
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/nodekit/nodekit/internal/statefile"
)

// chooseKubeconfig returns the kubeconfig, or the bootstrap one if it must stand in.
func chooseKubeconfig(opts Options) (config *rest.Config, bootstrapping bool, err error) {
	config, err = loadKubeconfig(opts.Kubeconfig)
	usable := err == nil && !hasStaleCertificate(config)
	if usable || opts.BootstrapKubeconfig == "" {
		return config, false, err
	}
	bootstrap, bootstrapErr := loadKubeconfig(opts.BootstrapKubeconfig)
	switch {
	case bootstrapErr == nil:
		return bootstrap, true, nil
	case err == nil:
		// kubeadm deletes the bootstrap file after use. An expired certificate
		// must not keep static pods from running.
		return config, false, nil
	default:
		return nil, false, errors.Join(err, bootstrapErr)
	}
}

// loadKubeconfig reads exactly one file, with no fallback to the environment.
func loadKubeconfig(path string) (*rest.Config, error) {
	file, err := clientcmd.LoadFromFile(path)
	if err == nil {
		err = clientcmd.ResolveLocalPaths(file)
	}
	var config *rest.Config
	if err == nil {
		config, err = clientcmd.NewNonInteractiveClientConfig(*file, "", &clientcmd.ConfigOverrides{}, nil).ClientConfig()
	}
	if clientcmd.IsEmptyConfig(err) {
		err = errors.New("its current-context names no cluster")
	}
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", path, err)
	}
	return config, nil
}

func hasStaleCertificate(config *rest.Config) bool {
	hasCertificate := config.CertFile != "" || len(config.CertData) > 0
	return hasCertificate && !valid(certificateOf(config))
}

// certificateOf returns a kubeconfig's client certificate, or nil if it has none
// that can be read.
func certificateOf(config *rest.Config) *tls.Certificate {
	config = rest.CopyConfig(config)
	if err := rest.LoadTLSFiles(config); err != nil {
		return nil
	}
	cert, err := tls.X509KeyPair(config.CertData, config.KeyData)
	if err != nil {
		return nil
	}
	return &cert
}

func valid(cert *tls.Certificate) bool {
	return cert != nil && time.Now().Before(cert.Leaf.NotAfter)
}

// writeKubeconfig writes a kubeconfig for server whose only credentials are the
// certificate and key in pemFile.
func writeKubeconfig(path string, server *rest.Config, pemFile string) error {
	cluster := &clientcmdapi.Cluster{
		Server:                   server.Host,
		TLSServerName:            server.ServerName,
		InsecureSkipTLSVerify:    server.Insecure,
		CertificateAuthority:     server.CAFile,
		CertificateAuthorityData: server.CAData,
	}
	if server.Proxy != nil {
		// A kubeconfig's proxy is the same for every request.
		if proxy, err := server.Proxy(nil); err == nil && proxy != nil {
			cluster.ProxyURL = proxy.String()
		}
	}
	data, err := clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"default-cluster": cluster},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"default-auth": {ClientCertificate: pemFile, ClientKey: pemFile}},
		Contexts:       map[string]*clientcmdapi.Context{"default-context": {Cluster: "default-cluster", AuthInfo: "default-auth", Namespace: "default"}},
		CurrentContext: "default-context",
	})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return statefile.Write(path, data)
}
