package apiclient

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync"
	"testing"
	"time"

	certificates "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// server is as much of an API server as a certificate request needs. Its /whoami
// answers with the caller's credentials, and its /watch never ends.
type server struct {
	*httptest.Server
	t   *testing.T
	dir string
	key ed25519.PrivateKey

	// askers gets the credentials of each request for a certificate. It is signed
	// once it has been received.
	askers chan string
	mu     sync.Mutex
	issued []certificates.CertificateSigningRequest
}

func newServer(t *testing.T) *server {
	s := &server{t: t, dir: t.TempDir(), askers: make(chan string)}
	_, s.key, _ = ed25519.GenerateKey(nil)
	const requests = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
	mux := http.NewServeMux()
	mux.HandleFunc("/whoami", func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, credentials(r)) })
	mux.HandleFunc("/watch", hang)
	mux.HandleFunc("POST "+requests, s.create)
	mux.HandleFunc("GET "+requests, s.list)
	s.Server = httptest.NewUnstartedServer(mux)
	s.EnableHTTP2 = true
	s.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.StartTLS()
	t.Cleanup(func() {
		s.CloseClientConnections()
		s.Close()
	})
	return s
}

func credentials(r *http.Request) string {
	who := r.Header.Get("Authorization")
	for _, cert := range r.TLS.PeerCertificates {
		who += cert.Subject.String()
	}
	return who
}

func hang(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	w.(http.Flusher).Flush()
	<-r.Context().Done()
}

func (s *server) create(w http.ResponseWriter, r *http.Request) {
	var request certificates.CertificateSigningRequest
	body, _ := io.ReadAll(r.Body)
	if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, &request); err != nil {
		s.t.Error(err)
		return
	}
	select {
	case s.askers <- credentials(r):
	case <-r.Context().Done():
		return
	}
	block, _ := pem.Decode(request.Spec.Request)
	parsed, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil || request.Spec.SignerName != certificates.KubeAPIServerClientKubeletSignerName {
		s.t.Errorf("request for %s: %v", request.Spec.SignerName, err)
		return
	}
	request.Name = "csr"
	request.Status.Conditions = []certificates.CertificateSigningRequestCondition{{Type: certificates.CertificateApproved}}
	request.Status.Certificate = s.sign(parsed.Subject, parsed.PublicKey, time.Hour)
	s.mu.Lock()
	s.issued = []certificates.CertificateSigningRequest{request}
	s.mu.Unlock()
	reply(w, request)
}

func (s *server) list(w http.ResponseWriter, r *http.Request) {
	switch query := r.URL.Query(); {
	case query.Has("sendInitialEvents"):
		w.WriteHeader(http.StatusBadRequest)
	case query.Has("watch"):
		hang(w, r)
	default:
		s.mu.Lock()
		defer s.mu.Unlock()
		reply(w, certificates.CertificateSigningRequestList{Items: s.issued})
	}
}

func reply(w http.ResponseWriter, object any) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(object)
}

func (s *server) sign(subject pkix.Name, key any, life time.Duration) []byte {
	template := &x509.Certificate{Subject: subject, NotBefore: time.Now().Add(-time.Minute), NotAfter: time.Now().Add(life)}
	der, err := x509.CreateCertificate(rand.Reader, template, &x509.Certificate{}, key, s.key)
	if err != nil {
		s.t.Error(err)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

// user returns a certificate that expires after life, which may be negative.
func (s *server) user(name string, life time.Duration) *clientcmdapi.AuthInfo {
	public, private, _ := ed25519.GenerateKey(nil)
	der, _ := x509.MarshalPKCS8PrivateKey(private)
	return &clientcmdapi.AuthInfo{
		ClientCertificateData: s.sign(pkix.Name{CommonName: name}, public, life),
		ClientKeyData:         pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}),
	}
}

func (s *server) kubeconfig(name string, user *clientcmdapi.AuthInfo) string {
	path := filepath.Join(s.dir, name)
	check.Must(s.t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"c": {
			Server:                   s.URL,
			CertificateAuthorityData: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw}),
		}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"u": user},
		Contexts:       map[string]*clientcmdapi.Context{"x": {Cluster: "c", AuthInfo: "u"}},
		CurrentContext: "x",
	}, path))
	return path
}
