package source

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const secret = "hunter2"

// outage is the content with which a site answers 503.
const outage = "outage"

// site serves a manifest, and has options to fetch it that are full of secrets.
type site struct {
	opts    Options
	content atomic.Value
	fetches atomic.Int64
}

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func withSecrets(url string) string {
	return strings.Replace(url, "//", "//"+secret+":"+secret+"@", 1) + "?token=" + secret
}

func newSite(t *testing.T, content string) *site {
	t.Parallel()
	s := &site{}
	s.content.Store(content)
	url := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		s.fetches.Add(1)
		if content := s.content.Load(); content == outage {
			http.Error(w, secret, http.StatusServiceUnavailable)
		} else {
			fmt.Fprint(w, content)
		}
	})
	s.opts = Options{
		ManifestURL: withSecrets(url + "/pods"), ManifestURLHeader: http.Header{"Token": {secret}}, PollInterval: 10 * time.Millisecond,
		ManifestPath: t.TempDir(), RootDir: t.TempDir(),
	}
	return s
}

// awaitPoll returns once a whole poll has begun and ended.
func (s *site) awaitPoll() {
	for want := s.fetches.Load() + 2; s.fetches.Load() < want; {
		time.Sleep(s.opts.PollInterval)
	}
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

func TestURLGivesPods(t *testing.T) {
	s := newSite(t, podsText("a:one", "b:one"))
	r := startWith(t, s.opts)
	r.expect("+a one", "+b one")
	for snapshot := range r.store.All() {
		check.Equal(t, "source", snapshot.Source, nodekit.SourceHTTP)
		check.Equal(t, "tolerations", snapshot.Pod.Spec.Tolerations, nil)
	}
	s.content.Store(listText("PodList", podText("b", "two"), podText("a", "one")))
	r.expect("-b one", "+b two")

	s.content.Store(outage)
	r.expect("/pods: can't fetch it: 503 Service Unavailable")
	s.awaitPoll()
	s.content.Store(podsText("a:two", "b:''"))
	r.expect("/pods: document 2: spec.containers[0].image: Required")
	r.expectNothing()

	state, err := os.ReadFile(stateFile(s.opts.RootDir).Path)
	check.Must(t, err)
	check.Equal(t, "whether the state has a secret", strings.Contains(string(state), secret), false)
}

func TestURLMustDropAPodTwice(t *testing.T) {
	for _, test := range []struct {
		first, second string
		pods          int
	}{
		{"", "", 0},
		{"# at noon\n" + podsText("b:one"), "# later\n" + podsText("b:one"), 1},
		{"", podsText("b:one", "a:one"), 2},
		{"", "# nothing\n", 2},
	} {
		tracker, now := newTracker(testNode, &manifestURL{name: "url"}), time.Unix(1, 0)
		tracker.readURL(now, []byte(podsText("a:one", "b:one")), nil)
		check.Equal(t, "wait", tracker.readURL(now.Add(time.Hour), []byte(test.first), nil), partSettleTime)
		check.Equal(t, "pods meanwhile", len(tracker.url.granted), 2)
		check.Equal(t, "second wait", tracker.readURL(now.Add(time.Hour+partSettleTime), []byte(test.second), nil), 0)
		check.Equal(t, "pods after "+test.second, len(tracker.url.granted), test.pods)
	}
}

func TestEachLossOfTheURLsWaitsInFull(t *testing.T) {
	whole := podsText("a:one", "b:one")
	for name, second := range map[string]string{
		"all pods":      "",
		"the other pod": "# later\n" + podsText("a:one"),
		"the last line": strings.TrimSuffix(whole, "    workingDir: /work\n"),
	} {
		tracker, now := newTracker(testNode, &manifestURL{name: "url"}), time.Unix(1, 0)
		tracker.readURL(now, []byte(whole), nil)
		tracker.readURL(now, []byte(podsText("b:one")), nil)
		now = now.Add(partSettleTime)
		check.Equal(t, "wait without "+name, tracker.readURL(now, []byte(second), nil), partSettleTime)
		check.Equal(t, "in force meanwhile", string(tracker.url.inForce.content), whole)
		tracker.readURL(now.Add(partSettleTime), []byte(second), nil)
		check.Equal(t, "in force afterwards", string(tracker.url.inForce.content), second)
	}
}

func TestFirstOfFileAndURLKeepsAPod(t *testing.T) {
	s := newSite(t, podsText("a:url", "b:url"))
	write(t, s.opts.ManifestPath, "a", podText("a", "file"))
	r := startWith(t, s.opts)
	r.expect("+a file", "Refusing part of a static pod manifest", "+b url")
	write(t, r.dir, "b", podText("b", "file"))
	r.expect("pod default/b-node-1 is already described by http://127.0.0.1")
	r.stop()

	r = startWith(t, s.opts)
	r.expect("+a file", "already described", "already described", "+b url")
	check.Must(t, os.Remove(filepath.Join(r.dir, "a")))
	r.expect("-a file", "+a url")
}

func TestRestartWhileTheURLIsDown(t *testing.T) {
	s := newSite(t, podsText("a:one"))
	startWith(t, s.opts).stop()
	s.content.Store(outage)
	r := startWith(t, s.opts)
	r.expect("stays in force", "+a one")
	r.stop()

	s.content.Store(podsText("a:two"))
	r = startWith(t, s.opts)
	r.expect("+a two")
	r.stop()

	// A copy doesn't outlast its URL.
	startWith(t, Options{RootDir: s.opts.RootDir}).stop()
	s.content.Store(outage)
	r = launch(t, s.opts)
	r.expect("503")
	s.awaitPoll()
	r.expectNothing()
	check.Equal(t, "whether it synced with nothing to go by", isClosed(r.store.AllSynced()), false)
}

func TestURLThatIsDownIsAwaitedOnlyForPodsThatRun(t *testing.T) {
	s := newSite(t, podsText("a:one"))
	startWith(t, s.opts).stop()
	s.content.Store(outage)
	saved, err := parseManifest([]byte(podsText("a:one")), testNode, nodekit.SourceHTTP)
	check.Must(t, err)
	const runtimeAway, strangerRuns, strangerGone = 0, 1, 2
	var stage atomic.Int32
	s.opts.RunningUIDs = func(context.Context, nodekit.PodSource) ([]types.UID, error) {
		switch stage.Load() {
		case runtimeAway:
			return nil, errors.New("the runtime is away")
		case strangerRuns:
			return []types.UID{saved.pods[0].pod.UID, "a-kubelets"}, nil
		default:
			return []types.UID{saved.pods[0].pod.UID}, nil
		}
	}
	r := launch(t, s.opts)
	<-r.store.MayStart(nodekit.SourceHTTP)
	r.expect("stays in force", "+a one")
	for _, next := range []int32{strangerRuns, strangerGone} {
		s.awaitPoll()
		check.Equal(t, "whether the URL's pods may be cleaned up", isClosed(r.store.MayCleanUp(nodekit.SourceHTTP)), false)
		stage.Store(next)
	}
	<-r.store.AllSynced()
}

func TestTakeoverAtTheURLsFirstAnswer(t *testing.T) {
	s := newSite(t, outage)
	s.opts.Takeover = &Takeover{
		RunningUID: func(context.Context, types.NamespacedName) (types.UID, error) { return "old", nil },
		Supported:  func(context.Context, *v1.Pod) error { return &nodekit.RefusalError{Reason: "Unsupported"} },
	}
	r := launch(t, s.opts)
	r.expect("503")
	s.content.Store(podsText("a:one"))
	<-r.store.AllSynced()
	if r.store.Get("old") == nil {
		t.Error("the pod did not take the running one's UID")
	}
}

func TestReadManifestsAsksTheURL(t *testing.T) {
	s := newSite(t, podsText("a:url", "b:url"))
	write(t, s.opts.ManifestPath, "a", podText("a", "file"))
	source, err := New(testNode, store.New(), s.opts)
	check.Must(t, err)
	for _, want := range []struct {
		pods    int
		problem string
	}{{2, "/pods: metadata.name: pod default/a-node-1 is already described"}, {1, "/pods: can't fetch it: 503"}} {
		pods, refused := source.ReadManifests()
		check.Equal(t, "pods", len(pods), want.pods)
		wantError(t, errors.Join(refused...), want.problem)
		check.Equal(t, "whether a secret shows", strings.Contains(fmt.Sprint(refused), secret), false)
		s.content.Store(outage)
	}
}

func secretURL(t *testing.T, url string) *manifestURL {
	u, err := newManifestURL(withSecrets(url), http.Header{"x-token": {secret, "more"}})
	check.Must(t, err)
	return u
}

func TestSecretsStayWithTheirHost(t *testing.T) {
	echo := func(w http.ResponseWriter, r *http.Request) {
		user, password, _ := r.BasicAuth()
		fmt.Fprint(w, user, password, r.Header["X-Token"], strings.Contains(r.Referer(), secret))
	}
	other := serve(t, echo)
	first := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if to := map[string]string{"/near": "http://" + r.Host + "/", "/far": other}[r.URL.Path]; to != "" {
			http.Redirect(w, r, to, http.StatusFound)
		} else {
			echo(w, r)
		}
	})
	for path, want := range map[string]string{"/": "hunter2hunter2[hunter2 more]", "/near": "hunter2hunter2[hunter2 more]", "/far": "[] false"} {
		content, err := secretURL(t, first+path).fetch(t.Context())
		check.Must(t, err)
		if !strings.HasPrefix(string(content), want) {
			t.Errorf("%s: the last server got %q, want %q", path, content, want)
		}
	}
}

func TestBadAnswers(t *testing.T) {
	for want, handler := range map[string]http.HandlerFunc{
		"204 No Content":     func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) },
		"after 10 redirects": func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, r.RequestURI, http.StatusFound) },
		"unexpected EOF":     func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Content-Length", "9") },
		"than 10 MiB":        func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Content-Length", "99999999") },
		"redirect is malformed": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Location", "/%zz?"+r.URL.RawQuery)
			w.WriteHeader(http.StatusFound)
		},
		"the answer or": func(w http.ResponseWriter, r *http.Request) { w.Header().Set("Transfer-Encoding", r.URL.RawQuery) },
		"larger than": func(w http.ResponseWriter, _ *http.Request) {
			for err := error(nil); err == nil; {
				_, err = io.WriteString(w, strings.Repeat("#", 1<<16))
			}
		},
		"timed out": func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		},
	} {
		u := secretURL(t, serve(t, handler))
		if want == "timed out" {
			u.client.Timeout /= 100
		}
		_, err := u.fetch(t.Context())
		wantError(t, err, want)
		check.Equal(t, fmt.Sprint("whether a secret is in ", err), strings.Contains(fmt.Sprint(err), secret), false)
	}
}

func TestNoRedirectFromHTTPSToHTTP(t *testing.T) {
	plain := serve(t, func(http.ResponseWriter, *http.Request) { t.Error("the redirect was followed") })
	server := httptest.NewTLSServer(http.RedirectHandler(plain, http.StatusFound))
	defer server.Close()
	u := secretURL(t, server.URL)
	_, err := u.fetch(t.Context())
	wantError(t, err, "certificate")
	u.client.Transport = server.Client().Transport
	_, err = u.fetch(t.Context())
	wantError(t, err, "from https to http")
}

func TestLastingFailureKeepsItsWords(t *testing.T) {
	reset := func(n int) error {
		return &net.OpError{Op: "read", Source: &net.TCPAddr{Port: n}, Addr: &net.TCPAddr{Port: n}, Err: syscall.ECONNRESET}
	}
	for want, failure := range map[string]func(n int) error{
		"connection reset": reset,
		"the proxy":        func(n int) error { return &net.OpError{Op: "proxyconnect", Err: reset(n)} },
		"DNS lookup":       func(n int) error { return &net.OpError{Op: "dial", Err: &net.DNSError{Err: reset(n).Error()}} },
		"no such host": func(n int) error {
			return &net.OpError{Op: "dial", Err: &net.DNSError{Server: fmt.Sprint(n), Err: "no such host", IsNotFound: true}}
		},
		"has expired": func(n int) error {
			return &tls.CertificateVerificationError{Err: x509.CertificateInvalidError{Reason: x509.Expired, Detail: fmt.Sprint("current time ", n)}}
		},
	} {
		u, dials := secretURL(t, "http://pods.test"), 0
		u.client.Transport = &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
			dials++
			return nil, failure(dials)
		}}
		_, first := u.fetch(t.Context())
		_, second := u.fetch(t.Context())
		wantError(t, first, want)
		check.Equal(t, "the second error", fmt.Sprint(second), fmt.Sprint(first))
	}
}

func TestReadManifestsEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	url := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
	})
	source, err := New(testNode, store.New(), Options{ManifestURL: url})
	check.Must(t, err)
	refused := source.Preview(ctx).Refused
	wantError(t, errors.Join(refused...), context.Canceled.Error())
}

func TestOnlyAURLThatWasInUseIsTakenToHaveNoPods(t *testing.T) {
	s := newSite(t, podsText("a:one"))
	startWith(t, s.opts).stop()
	for rootDir, want := range map[string]bool{s.opts.RootDir: true, t.TempDir(): false} {
		pods := store.New() // Its API source never syncs.
		source, err := New(testNode, pods, Options{RootDir: rootDir})
		check.Must(t, err)
		_, err = newStaticPods(t.Context(), source)
		check.Must(t, err)
		check.Equal(t, "whether the URL's pods may be cleaned up", isClosed(pods.MayCleanUp(nodekit.SourceHTTP)), want)
	}
}
