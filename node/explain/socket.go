package explain

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/nodekit/nodekit/internal/unixsocket"
)

const socketTimeout = 10 * time.Second

// SocketPath returns where the agent with that root directory answers.
func SocketPath(rootDir string) string { return filepath.Join(rootDir, "nodekit", "explain.sock") }

// CheckStart returns why [Explainer.Run] could not make its socket. It changes nothing.
func (e *Explainer) CheckStart(context.Context) error {
	if e.opts.Socket == "" {
		return nil
	}
	return unixsocket.CheckListen(e.opts.Socket)
}

func (e *Explainer) serveSocket(ctx context.Context) error {
	listener, err := unixsocket.Listen(e.opts.Socket)
	if err != nil {
		return fmt.Errorf("explain: %w", err)
	}
	server := &http.Server{Handler: e, ReadTimeout: socketTimeout, WriteTimeout: socketTimeout}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(listener); ctx.Err() == nil {
		return fmt.Errorf("explain: %w", err)
	}
	return nil
}

// Ask returns the answer of the agent at a socket. The pod is "<namespace>/<name>", a name
// alone, or empty for the node as a whole.
func Ask(ctx context.Context, socket, pod string, format Format) (string, error) {
	query := url.Values{"format": {string(format)}}
	route := "/explain"
	if namespace, name, ok := strings.Cut(pod, "/"); ok {
		route += "/" + url.PathEscape(namespace) + "/" + url.PathEscape(name)
	} else {
		query.Set("pod", pod)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://agent"+route+"?"+query.Encode(), nil)
	if err != nil {
		return "", err
	}
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	client := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}, Timeout: socketTimeout}

	response, err := client.Do(request)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return "", fmt.Errorf("only the agent's own user may open %s", socket)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return "", fmt.Errorf("no agent answers at %s: it is stopped, has another root directory, or still waits for the container runtime", socket)
	case err != nil:
		return "", fmt.Errorf("asking the agent at %s: %w", socket, err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return "", fmt.Errorf("asking the agent at %s: %w", socket, err)
	}
	if response.StatusCode != http.StatusOK {
		return "", errors.New(strings.TrimSpace(string(body)))
	}
	return string(body), nil
}
