package server_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc/test/bufconn"
	authnv1 "k8s.io/api/authentication/v1"
	authzv1 "k8s.io/api/authorization/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/keyutil"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) {
	// net/http lingers for half a second on a connection whose request it has cut short.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("net/http.(*conn).closeWriteAndWait"))
}

const (
	httpsAddress    = "0.0.0.0:10250"
	healthzAddress  = "127.0.0.1:10248"
	readOnlyAddress = "0.0.0.0:10255"
	// admin is a token with every right.
	admin = "admin"
)

// rig is a server on an in-memory network, which suits a synctest bubble.
type rig struct {
	t       *testing.T
	dir     string
	ca      *tls.Certificate
	pods    *store.Store
	api     *fakeAPI
	options server.Options
	ports   map[string]*bufconn.Listener
	stop    func()
}

// newRig returns a rig whose options the test may change before it calls start.
func newRig(t *testing.T) *rig {
	r := &rig{t: t, dir: t.TempDir(), ca: issue(t, nil, pkix.Name{CommonName: "ca"}), pods: store.New(), api: &fakeAPI{}}
	config := &kubeletconfig.KubeletConfiguration{}
	config.Authentication.X509.ClientCAFile, _ = r.write("ca", r.ca)
	config.TLSCertFile, config.TLSPrivateKeyFile = r.write("serving", issue(t, r.ca, pkix.Name{CommonName: "first"}))
	r.options = server.Options{
		Config: config,
		API:    &rest.Config{Host: "http://api.test", Transport: r.api, QPS: -1, ContentConfig: rest.ContentConfig{ContentType: "application/json"}},
		Listen: func(_, address string) (net.Listener, error) {
			if listener := r.ports[address]; listener != nil {
				return timeoutListener{listener}, nil
			}
			return nil, errors.New("can't listen on " + address)
		},
	}
	return r
}

func (r *rig) start(extend ...func(*server.Server)) *rig {
	r.t.Helper()
	r.ports = map[string]*bufconn.Listener{httpsAddress: bufconn.Listen(1 << 16), healthzAddress: bufconn.Listen(1 << 16)}
	if r.options.Config.ReadOnlyPort != 0 {
		r.ports[readOnlyAddress] = bufconn.Listen(1 << 16)
	}
	s, err := server.New("node-1", r.pods, r.options)
	check.Must(r.t, err)
	for _, f := range extend {
		f(s)
	}
	ctx, cancel := context.WithCancel(r.t.Context())
	done := make(chan error)
	go func() { done <- s.Run(ctx) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			r.t.Errorf("Run: %v", err)
		}
	})
	r.t.Cleanup(r.stop)
	return r
}

// timeoutListener's connections report a deadline as real ones do, which net/http relies on.
type timeoutListener struct{ net.Listener }

func (l timeoutListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return &timeoutConn{Conn: conn}, err
}

type timeoutConn struct {
	net.Conn
	mu       sync.Mutex
	deadline time.Time
}

func (c *timeoutConn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *timeoutConn) SetReadDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.deadline = t
	return c.Conn.SetReadDeadline(t)
}

// expired reports whether the deadline has passed, and otherwise sets it again:
// bufconn's timer for an earlier deadline can fire after that was replaced.
func (c *timeoutConn) expired() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.deadline.IsZero() && !time.Now().Before(c.deadline) || c.Conn.SetReadDeadline(c.deadline) != nil
}

func (c *timeoutConn) Read(p []byte) (int, error) {
	for {
		n, err := c.Conn.Read(p)
		if err == nil || err.Error() != os.ErrDeadlineExceeded.Error() {
			return n, err
		}
		if c.expired() {
			return n, os.ErrDeadlineExceeded
		}
	}
}

// dial sends no server name, like a client that connects by IP.
func (r *rig) dial() (*tls.Conn, error) {
	raw, err := r.ports[httpsAddress].Dial()
	if err != nil {
		return nil, err
	}
	r.t.Cleanup(func() { raw.Close() })
	conn := tls.Client(raw, &tls.Config{InsecureSkipVerify: true})
	return conn, conn.Handshake()
}

// client speaks HTTP/1.1, and shows the certificate, if any, whoever the server asks for.
func (r *rig) client(certificate *tls.Certificate) *http.Client {
	transport := &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return r.ports[address].DialContext(ctx)
		},
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
	}
	if certificate != nil {
		transport.TLSClientConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return certificate, nil }
	}
	r.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

// request takes a route such as "GET /pods", and headers such as "Upgrade: websocket".
func (r *rig) request(token, route string, headers ...string) *http.Request {
	method, url, _ := strings.Cut(route, " ")
	if strings.HasPrefix(url, "/") {
		url = "https://" + httpsAddress + url
	}
	request, err := http.NewRequestWithContext(r.t.Context(), method, url, nil)
	check.Must(r.t, err)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	return request
}

func (r *rig) send(client *http.Client, request *http.Request) (int, string) {
	r.t.Helper()
	response, err := client.Do(request)
	check.Must(r.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check.Must(r.t, err)
	return response.StatusCode, string(body)
}

// expect checks the status, and that the body has part in it. It returns the body.
func (r *rig) expect(token, route string, status int, part string, headers ...string) string {
	r.t.Helper()
	code, body := r.send(r.client(nil), r.request(token, route, headers...))
	if code != status || !strings.Contains(body, part) {
		r.t.Errorf("%s: got %d %.300q, want %d with %q", route, code, body, status, part)
	}
	return body
}

// issue makes a certificate that lasts an hour. With no issuer, it is a CA.
func issue(t *testing.T, issuer *tls.Certificate, subject pkix.Name, usages ...x509.ExtKeyUsage) *tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check.Must(t, err)
	template := &x509.Certificate{
		Subject: subject, NotBefore: time.Now().Add(-time.Minute), NotAfter: time.Now().Add(time.Hour),
		ExtKeyUsage: usages, IsCA: issuer == nil, BasicConstraintsValid: true,
	}
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, &key.PublicKey, issuer.PrivateKey)
	check.Must(t, err)
	leaf, err := x509.ParseCertificate(der)
	check.Must(t, err)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}

func encode(t *testing.T, pair *tls.Certificate) (certPEM, keyPEM []byte) {
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(pair.PrivateKey)
	check.Must(t, err)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Leaf.Raw}), keyPEM
}

func (r *rig) write(name string, pair *tls.Certificate) (certFile, keyFile string) {
	certFile, keyFile = filepath.Join(r.dir, name+".crt"), filepath.Join(r.dir, name+".key")
	certPEM, keyPEM := encode(r.t, pair)
	check.Must(r.t, errors.Join(os.WriteFile(certFile, certPEM, 0o600), os.WriteFile(keyFile, keyPEM, 0o600)))
	return certFile, keyFile
}

// fakeAPI takes any token but "bad" for a user's name. A user such as "get:pods"
// has just that right on node-1, and admin has all.
type fakeAPI struct {
	mu     sync.Mutex
	down   bool
	tokens int
	asked  []authzv1.SubjectAccessReviewSpec
}

func (a *fakeAPI) setDown(down bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.down = down
}

func (a *fakeAPI) reviews() (tokens int, asked []authzv1.SubjectAccessReviewSpec) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.tokens, slices.Clone(a.asked)
}

func (a *fakeAPI) RoundTrip(request *http.Request) (*http.Response, error) {
	if strings.HasSuffix(request.URL.Path, "/tokenreviews") {
		return answer(request, a.reviewToken)
	}
	return answer(request, a.reviewAccess)
}

func answer[Review any](request *http.Request, decide func(*Review) (*Review, error)) (*http.Response, error) {
	defer request.Body.Close()
	review := new(Review)
	if err := json.NewDecoder(request.Body).Decode(review); err != nil {
		return nil, err
	}
	review, err := decide(review)
	if err != nil {
		return nil, err
	}
	response := httptest.NewRecorder()
	response.Header().Set("Content-Type", "application/json")
	err = json.NewEncoder(response).Encode(review)
	return response.Result(), err
}

func (a *fakeAPI) reviewToken(review *authnv1.TokenReview) (*authnv1.TokenReview, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.tokens++; a.down {
		return nil, errors.New("down")
	}
	user := authnv1.UserInfo{Username: review.Spec.Token, UID: "7", Extra: map[string]authnv1.ExtraValue{"scope": {"all"}}}
	return &authnv1.TokenReview{Status: authnv1.TokenReviewStatus{Authenticated: user.Username != "bad", User: user}}, nil
}

func (a *fakeAPI) reviewAccess(review *authzv1.SubjectAccessReview) (*authzv1.SubjectAccessReview, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.asked = append(a.asked, review.Spec); a.down {
		return nil, errors.New("down")
	}
	user, what := review.Spec.User, review.Spec.ResourceAttributes
	allowed := what.Resource == "nodes" && what.Name == "node-1" && (user == admin || user == what.Verb+":"+what.Subresource)
	return &authzv1.SubjectAccessReview{Status: authzv1.SubjectAccessReviewStatus{Allowed: allowed}}, nil
}
