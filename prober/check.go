package prober

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/httpaction"
)

const (
	defaultUserAgent = "kube-probe/1.34"
	triesOnError     = 3
	maxMessageBytes  = 10 << 10
	// maxGRPCBytes bounds a health server's header, and its answer of two bytes.
	maxGRPCBytes = 64 << 10
	// bodyTimeout is how long an HTTP server may go on writing after its status line.
	// The body decides nothing, but servers log an error if it is cut off.
	bodyTimeout = 100 * time.Millisecond
)

// Request names a probe and the running container to try it on.
type Request struct {
	Probe *v1.Probe
	// Container gives named ports, and the variables of a command.
	Container *v1.Container
	// ID is passed to the Execer.
	ID nodekit.ContainerID
	// PodIP is the host, unless the probe names one.
	PodIP netip.Addr
}

// Result is the outcome of one attempt.
type Result struct {
	Passed bool
	// Message says why the attempt failed or, if it passed, gives a warning. It is
	// valid UTF-8 of at most 10 KiB.
	Message string
}

// Check makes one attempt within the probe's timeout, knowing nothing of delays,
// periods or thresholds. An error means that three tries could not tell whether
// the container is well, or that ctx ended. Of the options, it uses all but
// Recorder and OnChange.
func Check(ctx context.Context, r Request, opts Options) (Result, error) {
	if r.Probe == nil || r.Container == nil {
		return Result{}, errors.New("the request needs a Probe and a Container")
	}
	var err error
	for range triesOnError {
		var result Result
		stalls := watchForStalls(timeout(r.Probe))
		result, err = try(ctx, r, &opts)
		stalled := stalls.stop()
		if ctx.Err() != nil {
			return Result{}, ctx.Err()
		}
		if stalled && !result.Passed {
			err = cmp.Or(err, errStalled)
		}
		if err == nil {
			result.Message = clip(result.Message)
			return result, nil
		}
	}
	return Result{}, err
}

func clip(message string) string {
	return strings.ToValidUTF8(message[:min(len(message), maxMessageBytes)], "?")
}

func try(ctx context.Context, r Request, opts *Options) (Result, error) {
	if r.Probe.Exec != nil {
		return tryExec(ctx, r, opts)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout(r.Probe))
	defer cancel()
	switch {
	case r.Probe.HTTPGet != nil:
		return tryHTTP(ctx, r, opts)
	case r.Probe.TCPSocket != nil:
		return tryTCP(ctx, r, opts)
	case r.Probe.GRPC != nil:
		return tryGRPC(ctx, r, opts)
	default:
		return Result{}, errors.New("the probe has none of exec, httpGet, tcpSocket and grpc")
	}
}

func failure(format string, args ...any) (Result, error) {
	return Result{Message: fmt.Sprintf(format, args...)}, nil
}

// connectionFailure is a failure, unless it is the node's own.
func connectionFailure(err error) (Result, error) {
	if isLocalShortage(err) {
		return Result{}, err
	}
	return failure("%v", err)
}

func tryHTTP(ctx context.Context, r Request, opts *Options) (Result, error) {
	response, err := httpaction.Get(ctx, httpaction.Request{
		Action: r.Probe.HTTPGet, Container: r.Container, PodIP: r.PodIP,
		UserAgent: cmp.Or(opts.UserAgent, defaultUserAgent), Dial: opts.Dial, BodyTimeout: bodyTimeout,
	})
	if _, ok := errors.AsType[*httpaction.NoAnswerError](err); ok {
		return connectionFailure(err)
	}
	switch code := response.StatusCode; {
	case err != nil:
		return Result{}, err
	case code < http.StatusOK || code >= http.StatusBadRequest:
		return failure("HTTP probe failed with statuscode: %d", code)
	case code >= http.StatusMultipleChoices:
		return Result{Passed: true, Message: "Probe terminated redirects, Response body: " + response.RedirectBody}, nil
	default:
		return Result{Passed: true}, nil
	}
}

func tryTCP(ctx context.Context, r Request, opts *Options) (Result, error) {
	address, err := httpaction.Address(r.Probe.TCPSocket.Host, r.Probe.TCPSocket.Port, r.Container, r.PodIP)
	if err != nil {
		return Result{}, err
	}
	conn, err := httpaction.DialFunc(opts.Dial).Connect(ctx, address, httpaction.Graceful)
	if err != nil {
		return connectionFailure(err)
	}
	conn.Close()
	return Result{Passed: true}, nil
}

func tryGRPC(ctx context.Context, r Request, opts *Options) (Result, error) {
	action := r.Probe.GRPC
	address, err := httpaction.Address("", intstr.FromInt32(action.Port), r.Container, r.PodIP)
	if err != nil {
		return Result{}, err
	}
	security := insecure.NewCredentials()
	if ptr.Deref(action.Mode, "") == v1.GRPCProbeModeTLS {
		security = credentials.NewTLS(&tls.Config{InsecureSkipVerify: true}) // As for HTTPS.
	}
	var shortage atomic.Bool // gRPC passes on only the text of a dialer's error.
	// The target is a URL, in which an IPv6 zone's percent sign needs escaping.
	conn, err := grpc.NewClient("passthrough:///"+strings.ReplaceAll(address, "%", "%25"),
		grpc.WithTransportCredentials(security),
		grpc.WithUserAgent(cmp.Or(opts.UserAgent, defaultUserAgent)),
		// The library's own limit is 20 s, and only the probe's timeout may end the attempt.
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: 2 * timeout(r.Probe)}),
		grpc.WithMaxHeaderListSize(maxGRPCBytes),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			conn, err := httpaction.DialFunc(opts.Dial).Connect(ctx, address, httpaction.Reset)
			shortage.Store(isLocalShortage(err))
			return conn, err
		}),
	)
	if err != nil {
		return Result{}, err
	}
	defer conn.Close()
	request := &healthpb.HealthCheckRequest{Service: ptr.Deref(action.Service, "")}
	response, err := healthpb.NewHealthClient(conn).Check(ctx, request, grpc.MaxCallRecvMsgSize(maxGRPCBytes))
	switch {
	case err != nil && shortage.Load():
		return Result{}, err
	case status.Code(err) == codes.Unimplemented:
		return failure("this server does not implement the grpc health protocol (grpc.health.v1.Health): %v", err)
	case status.Code(err) == codes.DeadlineExceeded:
		return failure("timeout: health rpc to %s did not complete within %v", address, timeout(r.Probe))
	case err != nil:
		return failure("health rpc to %s failed: %v", address, err)
	case response.GetStatus() != healthpb.HealthCheckResponse_SERVING:
		return failure("service unhealthy (responded with %q)", response.GetStatus())
	default:
		return Result{Passed: true}, nil
	}
}

// Pods that never met an API server lack its defaults, so these supply them.

func timeout(p *v1.Probe) time.Duration { return seconds(positiveOr(p.TimeoutSeconds, 1)) }
func period(p *v1.Probe) time.Duration  { return seconds(positiveOr(p.PeriodSeconds, 10)) }
func successesNeeded(p *v1.Probe) int32 { return positiveOr(p.SuccessThreshold, 1) }
func failuresNeeded(p *v1.Probe) int32  { return positiveOr(p.FailureThreshold, 3) }

// tolerance is how long after its start a container may fail a probe and live.
func tolerance(p *v1.Probe) time.Duration {
	const century = 100 * 365 * 24 * time.Hour
	if time.Duration(failuresNeeded(p)) > century/period(p) {
		return century
	}
	return seconds(max(p.InitialDelaySeconds, 0)) + time.Duration(failuresNeeded(p))*period(p)
}

func positiveOr(value, fallback int32) int32 { return cmp.Or(max(value, 0), fallback) }
func seconds(n int32) time.Duration          { return time.Duration(n) * time.Second }
