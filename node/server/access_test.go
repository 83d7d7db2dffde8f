package server_test

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	authzv1 "k8s.io/api/authorization/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/server"
)

func TestEveryRouteNeedsItsRight(t *testing.T) {
	r := newRig(t).withRuntime(fakeRuntime{})
	r.options.Config.EnableSystemLogQuery = new(true)
	runtime := critest.Start(critest.Options{})
	t.Cleanup(runtime.Close)
	r.options.CRI, r.options.Logs = runtime.Client(), logFunc(nil)
	r.options.Explain = http.NotFoundHandler()
	r.options.Log, r.options.Version, r.options.Flags = &fakeLog{}, "v1.34.3", map[string]string{}
	r.start(func(s *server.Server) {
		s.Register("/metrics/resource")
		for _, pattern := range []string{"/stats/summary", "/vendor"} {
			s.Handle(pattern, http.NotFoundHandler())
		}
	})
	routes := map[string]string{
		"GET /healthz": "get:healthz get:proxy", "HEAD /healthz/ping": "get:healthz get:proxy", "GET /healthz/syncloop": "get:healthz get:proxy",
		"GET /pods": "get:pods get:proxy", "GET /pods/": "get:pods get:proxy", "GET /configz": "get:configz get:proxy",
		"GET /metrics": "get:metrics", "GET /metrics/resource": "get:metrics", "GET /stats/summary": "get:stats",
		"GET /logs/syslog": "get:log", "POST /checkpoint/ns/pod/main": "create:checkpoint",
		"GET /logs/?query=/syslog": "get:log", "GET /runningpods/": "get:pods get:proxy", "POST /stats/summary": "create:stats",
		"GET /explain": "get:pods get:proxy", "GET /explain/ns/pod": "get:pods get:proxy",
		"GET /containerLogs/ns/pod/main": "get:proxy", "GET /debug/pprof/threadcreate": "get:proxy",
		"GET /healthz/log": "get:healthz get:proxy", "GET /metrics/slis": "get:metrics", "GET /statusz": "get:statusz", "GET /flagz": "get:configz",
		"PUT /debug/flags/v": "update:proxy",
		"GET /vendor":        "get:proxy", "PUT /vendor": "update:proxy", "PATCH /vendor": "patch:proxy", "DELETE /vendor": "delete:proxy",
		"GET /": "get:proxy", "GET /metricsandmore": "get:proxy", "GET /metrics%2Fresource": "get:proxy",
		"GET /%65xec/ns/pod/main": "create:proxy",
	}
	for _, path := range []string{
		"/exec/ns/pod/main", "/exec/ns/pod/uid/main", "/attach/ns/pod/main", "/attach/ns/pod/uid/main", "/portForward/ns/pod", "/portForward/ns/pod/uid",
		"/run/ns/pod/main", "/run/ns/pod/uid/main",
	} {
		routes["GET "+path], routes["POST "+path] = "create:proxy", "create:proxy"
	}
	users := strings.Fields("get:proxy create:proxy update:proxy patch:proxy delete:proxy get:healthz get:pods get:configz get:metrics get:stats create:stats get:log create:checkpoint get:statusz")
	client := r.client(nil)
	for route, enough := range routes {
		upgrades, users := [][]string{nil}, users
		if enough == "create:proxy" {
			users = users[:3] // each refusal costs a handshake
			upgrades = append(upgrades, []string{"Connection: Upgrade", "Upgrade: websocket"}, []string{"Connection: Upgrade", "Upgrade: SPDY/3.1"})
		}
		for _, headers := range upgrades {
			for _, token := range []string{"", "bad"} {
				r.expect(token, route, http.StatusUnauthorized, "", headers...)
			}
			for _, user := range users {
				code, _ := r.send(client, r.request(user, route, headers...))
				if allowed := code != http.StatusForbidden; code == http.StatusUnauthorized || allowed != slices.Contains(strings.Fields(enough), user) {
					t.Errorf("%s %q answered %d to %s; it should need %s", route, headers, code, user, enough)
				}
			}
		}
	}
	// The client follows the redirect to the clean path, which is checked afresh.
	r.expect("get:metrics", "GET /metrics/../pods", http.StatusForbidden, "subresource(s)=[pods proxy]")
}

func TestReviewsDescribeTheUser(t *testing.T) {
	r := newRig(t).start()
	r.expect("alice", "GET /metrics", http.StatusForbidden, "Forbidden (user=alice, verb=get, resource=nodes, subresource(s)=[metrics])")
	r.send(r.client(issue(t, r.ca, pkix.Name{CommonName: "bob", Organization: []string{"ops"}})), r.request("", "GET /metrics"))
	what := &authzv1.ResourceAttributes{Verb: "get", Version: "v1", Resource: "nodes", Subresource: "metrics", Name: "node-1"}
	_, got := r.api.reviews()
	if diff := cmp.Diff([]authzv1.SubjectAccessReviewSpec{
		{ResourceAttributes: what, User: "alice", UID: "7", Groups: []string{"system:authenticated"}, Extra: map[string]authzv1.ExtraValue{"scope": {"all"}}},
		{ResourceAttributes: what, User: "bob", Groups: []string{"ops", "system:authenticated"}},
	}, got); diff != "" {
		t.Errorf("reviews (-want +got):\n%s", diff)
	}
}

func TestClientCertificates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t).start()
		expect := func(what string, client *http.Client, want int) {
			t.Helper()
			if code, _ := r.send(client, r.request("", "GET /healthz")); code != want {
				t.Errorf("%s: got %d, want %d", what, code, want)
			}
		}
		name, otherCA := pkix.Name{CommonName: admin}, issue(t, nil, pkix.Name{CommonName: "ca"})
		for what, certificate := range map[string]*tls.Certificate{
			"another issuer": issue(t, otherCA, name),
			"for servers":    issue(t, r.ca, name, x509.ExtKeyUsageServerAuth),
			"no name":        issue(t, r.ca, pkix.Name{Organization: []string{"system:masters"}}),
		} {
			expect(what, r.client(certificate), http.StatusUnauthorized)
		}
		old, fresh := r.client(issue(t, r.ca, name, x509.ExtKeyUsageClientAuth)), r.client(issue(t, otherCA, name))
		expect("a good one", old, http.StatusOK)

		r.write("ca", otherCA)
		expect("the old issuer, on an open connection", old, http.StatusUnauthorized)
		expect("the new issuer", fresh, http.StatusOK)
		time.Sleep(2 * time.Hour)
		expect("expired", fresh, http.StatusUnauthorized)
	})
}

func TestReviewsAreCachedButFailuresAreNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t).start()
		expectReviews := func(wantTokens, wantAccess int) {
			t.Helper()
			r.expect(admin, "GET /healthz", http.StatusOK, "")
			r.expect("alice", "GET /metrics", http.StatusForbidden, "")
			r.expect("bad", "GET /healthz", http.StatusUnauthorized, "")
			if tokens, access := r.api.reviews(); tokens != wantTokens || len(access) != wantAccess {
				t.Errorf("%d token and %d access reviews so far, want %d and %d", tokens, len(access), wantTokens, wantAccess)
			}
		}
		expectReviews(3, 2)
		expectReviews(3, 2)
		time.Sleep(time.Minute) // A denial lasts 30 s,
		expectReviews(3, 3)
		time.Sleep(2 * time.Minute) // a token 2 minutes,
		expectReviews(6, 4)
		time.Sleep(3 * time.Minute) // and a permission 5.
		expectReviews(9, 6)

		r.api.setDown(true)
		r.expect(admin, "GET /healthz", http.StatusOK, "")
		r.expect(admin, "GET /pods", http.StatusInternalServerError, "Authorization error")
		r.expect("get:pods", "GET /pods", http.StatusUnauthorized, "")
		r.api.setDown(false)
		r.expect(admin, "GET /pods", http.StatusOK, "")
		r.expect("get:pods", "GET /pods", http.StatusOK, "")
	})
}

func TestAnonymousAccessIsOptIn(t *testing.T) {
	r := newRig(t)
	r.options.Config.Authentication.Anonymous.Enabled = new(true)
	r.start()
	r.expect("", "GET /pods", http.StatusForbidden, "user=system:anonymous")
	r.expect("bad", "GET /pods", http.StatusUnauthorized, "")
}

func TestWithoutAnAPIServerNobodyIsAllowed(t *testing.T) {
	r := newRig(t)
	r.options.API = nil
	r.start()
	r.expect(admin, "GET /pods", http.StatusUnauthorized, "")
	if code, _ := r.send(r.client(issue(t, r.ca, pkix.Name{CommonName: admin})), r.request("", "GET /pods")); code != http.StatusForbidden {
		t.Errorf("a certificate got %d, want 403", code)
	}
}

func TestHandlersNeverSeeTheToken(t *testing.T) {
	r := newRig(t).start(func(s *server.Server) {
		s.Handle("/echo", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, "["+r.Header.Get("Authorization")+"]")
		}))
	})
	r.expect(admin, "GET /echo", http.StatusOK, "[]")
}
