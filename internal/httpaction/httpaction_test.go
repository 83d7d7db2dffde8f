package httpaction_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit/internal/httpaction"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var podIP = netip.MustParseAddr("2001:db8::1")

// get sends every connection to the server, and returns the addresses that were asked for.
func get(t *testing.T, server *httptest.Server, action v1.HTTPGetAction) (response httpaction.Response, dialed []string, err error) {
	action.Port = intstr.FromInt(8080)
	response, err = httpaction.Get(t.Context(), httpaction.Request{
		Action: &action, Container: &v1.Container{}, PodIP: podIP, UserAgent: "agent",
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			dialed = append(dialed, address)
			return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
		},
	})
	return response, dialed, err
}

func headers(pairs ...string) (all []v1.HTTPHeader) {
	for i := 0; i < len(pairs); i += 2 {
		all = append(all, v1.HTTPHeader{Name: pairs[i], Value: pairs[i+1]})
	}
	return all
}

func TestRequestOnTheWire(t *testing.T) {
	seen := make(chan string, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var header strings.Builder
		_ = r.Header.Write(&header)
		seen <- r.Method + " " + r.Host + " " + r.RequestURI + " " + strings.ReplaceAll(header.String(), "\r\n", "|")
	}))
	defer server.Close()
	const pod, usual = "[2001:db8::1]:8080", " Accept: */*|Connection: close|User-Agent: agent|"
	for name, c := range map[string]struct {
		action        v1.HTTPGetAction
		address, want string
	}{
		"defaults":       {v1.HTTPGetAction{}, pod, pod + " /" + usual},
		"query":          {v1.HTTPGetAction{Path: "ready?full=1&x=%2F#part"}, pod, pod + " /ready?full=1&x=%2F" + usual},
		"literal path":   {v1.HTTPGetAction{Path: "/100%\r\nX: y"}, pod, pod + " /100%25%0D%0AX:%20y" + usual},
		"colon in path":  {v1.HTTPGetAction{Path: "v1:health"}, pod, pod + " /v1:health" + usual},
		"space in query": {v1.HTTPGetAction{Path: "/?q=a b"}, pod, pod + " /?q=a%20b" + usual},
		"URL as path":    {v1.HTTPGetAction{Path: "https://u:p@other/x"}, pod, pod + " /x" + usual},
		"host":           {v1.HTTPGetAction{Host: "db.test"}, "db.test:8080", "db.test:8080 /" + usual},
		"host header":    {v1.HTTPGetAction{HTTPHeaders: headers("host", "site.test")}, pod, "site.test /" + usual},
		"own headers":    {v1.HTTPGetAction{HTTPHeaders: headers("accept", "a/b", "user-agent", "me", "x", "1", "X", "2")}, pod, pod + " / Accept: a/b|Connection: close|User-Agent: me|X: 1|X: 2|"},
		"empty defaults": {v1.HTTPGetAction{HTTPHeaders: headers("Accept", "", "User-Agent", "")}, pod, pod + " / Connection: close|"},
	} {
		response, dialed, err := get(t, server, c.action)
		if err != nil || response.StatusCode != http.StatusOK {
			t.Errorf("%s: got %+v, %v", name, response, err)
		} else if diff := cmp.Diff([]string{c.address, "GET " + c.want}, append(dialed, <-seen)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestProtocols(t *testing.T) {
	for name, c := range map[string]struct {
		action v1.HTTPGetAction
		major  int
	}{
		"https":         {v1.HTTPGetAction{Scheme: v1.URISchemeHTTPS}, 1},
		"https with h2": {v1.HTTPGetAction{Scheme: v1.URISchemeHTTPS}, 2},
		"h2c":           {v1.HTTPGetAction{Protocol: new(v1.HTTPProtocolHTTP2)}, 2},
		"explicit 1.1":  {v1.HTTPGetAction{Protocol: new(v1.HTTPProtocolHTTP1)}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if encoding := r.Header.Get("Accept-Encoding"); encoding != "" {
					t.Errorf("it accepts %s", encoding)
				}
				w.WriteHeader(http.StatusOK + r.ProtoMajor)
				for err := error(nil); err == nil; { // a body without end
					_, err = w.Write(make([]byte, 4096))
				}
			}))
			defer server.Close()
			if c.action.Scheme == v1.URISchemeHTTPS {
				server.EnableHTTP2 = c.major == 2
				server.StartTLS()
			} else {
				server.Config.Protocols = new(http.Protocols)
				server.Config.Protocols.SetHTTP1(true)
				server.Config.Protocols.SetUnencryptedHTTP2(true)
				server.Start()
			}
			if got, _, err := get(t, server, c.action); err != nil || got.StatusCode != http.StatusOK+c.major {
				t.Errorf("got %+v, %v; want HTTP/%d", got, err, c.major)
			}
		})
	}
}

func TestRedirects(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X") != "y" {
			t.Errorf("%s lacks the action's header", r.URL)
		}
		if to := r.FormValue("to"); to != "" {
			http.Redirect(w, r, to, http.StatusFound)
		} else if n, _ := strconv.Atoi(r.FormValue("hops")); n > 0 {
			http.Redirect(w, r, "/?hops="+strconv.Itoa(n-1), http.StatusTemporaryRedirect)
		}
	}))
	defer server.Close()
	for path, c := range map[string]struct {
		want     httpaction.Response
		dials    int
		lastDial string
	}{
		"?hops=9":                      {httpaction.Response{StatusCode: 200}, 10, "[2001:db8::1]:8080"},
		"?hops=10":                     {httpaction.Response{}, 10, "[2001:db8::1]:8080"},
		"?to=http://[2001:db8::1]/":    {httpaction.Response{StatusCode: 200}, 2, "[2001:db8::1]:80"},
		"?to=gopher://[2001:db8::1]/":  {httpaction.Response{}, 1, "[2001:db8::1]:8080"},
		"?to=http://other.test:8080/x": {httpaction.Response{StatusCode: 302, RedirectBody: "<a href=\"http://other.test:8080/x\">Found</a>.\n\n"}, 1, "[2001:db8::1]:8080"},
	} {
		got, dialed, err := get(t, server, v1.HTTPGetAction{Path: path, HTTPHeaders: headers("X", "y")})
		_, noAnswer := errors.AsType[*httpaction.NoAnswerError](err)
		if got != c.want || noAnswer != (c.want.StatusCode == 0) || len(dialed) != c.dials || dialed[c.dials-1] != c.lastDial {
			t.Errorf("%s: got %+v, %v through %v; want %+v", path, got, err, dialed, c)
		}
	}
}

func TestUnusableActionIsNeverSent(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	for name, action := range map[string]v1.HTTPGetAction{
		"line in a value": {HTTPHeaders: headers("X", "secret\r\nY: z")},
		"line in a name":  {HTTPHeaders: headers("X\r\nY", "z")},
		"line in a host":  {Host: "a\r\nY: z"},
		"path in a host":  {Host: "a/b?"},
		"unknown scheme":  {Scheme: "FTP"},
	} {
		_, dialed, err := get(t, server, action)
		if _, noAnswer := errors.AsType[*httpaction.NoAnswerError](err); err == nil || noAnswer || dialed != nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: got %v through %v", name, err, dialed)
		}
	}
}

func TestAddress(t *testing.T) {
	container := &v1.Container{Name: "web", Ports: []v1.ContainerPort{{ContainerPort: 1}, {Name: "http", ContainerPort: 80}}}
	for port, want := range map[intstr.IntOrString]string{
		intstr.FromInt(65535):      "[2001:db8::1]:65535",
		intstr.FromString("http"):  "[2001:db8::1]:80",
		intstr.FromString("81"):    "[2001:db8::1]:81",
		intstr.FromString("admin"): `container "web" has no port named "admin"`,
		intstr.FromString(""):      `container "web" has no port named ""`,
		intstr.FromInt(0):          "port 0 is not between 1 and 65535",
		intstr.FromInt(65536):      "port 65536 is not between 1 and 65535",
	} {
		got, err := httpaction.Address("", port, container, podIP)
		if err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("port %s: got %q, want %q", &port, got, want)
		}
	}
}
