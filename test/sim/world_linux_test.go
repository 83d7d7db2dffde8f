package sim

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/internal/wallclock"
	"github.com/nodekit/nodekit/node/config"
)

const nodeName = "node"

var nodeKey = key{"nodes", nodeName}

// world is a node, its cluster, and all that has happened to them.
type world struct {
	*testing.T
	api    *apiServer
	cri    *critest.Runtime
	driver *driver
	config *config.Config
	born   time.Time
	life   atomic.Pointer[life]

	stormy atomic.Bool
	// restored is set once etcd has been restored from a backup.
	restored     atomic.Bool
	faultPercent int
	// slowMethod, if set, is that of the requests which a dead webhook delays for good.
	slowMethod string
	// recovers means that agents have offline recovery. Only then is the link ever down.
	recovers bool
	link     atomic.Int32 // a linkState
	// clockOffset is the sum of the wall clock's jumps.
	clockOffset atomic.Int64

	mu         sync.Mutex
	dice       *rand.Rand
	faults     int
	log        []string
	pods       map[string]*workload
	violations []error
}

func newWorld(t *testing.T, seed uint64) *world {
	// Syncs to a real disk would take most of the time.
	dir := must(os.MkdirTemp("/dev/shm", "nodekit-sim"))
	t.Cleanup(func() { os.RemoveAll(dir) })
	w := &world{T: t, born: time.Now(), dice: rand.New(rand.NewPCG(seed, 0)), pods: map[string]*workload{}}
	w.recovers = seed%3 == 1
	w.faultPercent = []int{3, 10, 30, 50}[w.intN(4)]
	w.slowMethod = []string{"", "", "", http.MethodDelete, http.MethodPatch}[w.intN(5)]
	w.api = &apiServer{newStorage(), func() time.Time { return time.Now().Add(w.offset()) }}
	w.cri = critest.Start(critest.Options{Legacy: w.intN(10) == 0})
	w.cri.SetBehavior(w.behavior)
	w.spoilRuntime()
	w.driver = newDriver(w)

	var err error
	w.config, _, err = config.New(&v1beta1.KubeletConfiguration{
		ContainerRuntimeEndpoint:    critest.Endpoint,
		PodLogsDir:                  filepath.Join(dir, "logs"),
		ResolverConfig:              new(""),
		EnableServer:                new(false),
		HealthzPort:                 new(int32(0)),
		EvictionHard:                map[string]string{},
		ImageGCHighThresholdPercent: new(int32(100)),
	}, config.Node{Name: nodeName, RootDir: filepath.Join(dir, "root"), IPs: []netip.Addr{netip.MustParseAddr("127.0.0.1")}})
	if err != nil {
		t.Fatal(err)
	}
	return w
}

func (w *world) node() *v1.Node { return asNode(w.api.get(nodeKey)) }

// asNode returns a blank Node for nil.
func asNode(o object) *v1.Node {
	if o == nil {
		return &v1.Node{}
	}
	return o.(*v1.Node)
}

func (w *world) offset() time.Duration { return time.Duration(w.clockOffset.Load()) }

func (w *world) intN(n int) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.dice.IntN(n)
}

func (w *world) note(format string, args ...any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.log = append(w.log, fmt.Sprint(time.Since(w.born).Round(time.Millisecond), " ")+fmt.Sprintf(format, args...))
}

func (w *world) noteFault(format string, args ...any) {
	w.note("FAULT "+format, args...)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.faults++
}

func (w *world) history() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return strings.Join(w.log, "\n")
}

// A life is one run of the agent.
type life struct {
	// parts is nil until the agent has been built.
	parts atomic.Pointer[agent.Builder]
	// connected ends with the agent, and cuts it off from the runtime, the driver and the API server.
	connected context.Context
	die       context.CancelFunc
}

// logging returns a context for agents, whose log goes into the history.
func (w *world) logging(ctx context.Context) context.Context {
	write := func(_, line string) {
		w.note("%s", line)
		w.checkDiscreet(line)
	}
	log := funcr.New(write, funcr.Options{Verbosity: *verbosity})
	return wallclock.WithOffset(logr.NewContext(ctx, log), w.offset)
}

// supervise starts the agent again whenever it ends, as systemd would, until ctx ends.
func (w *world) supervise(ctx context.Context) {
	ctx = w.logging(ctx)
	for ctx.Err() == nil {
		l := &life{}
		l.connected, l.die = context.WithCancel(ctx)
		w.life.Store(l)
		w.note("the agent starts")
		w.maybeStartOffline()
		err := w.runAgent(l)
		if err != nil && l.connected.Err() == nil {
			w.note("the agent has given up: %v", err)
		}
		l.die()
		if w.stormy.Load() && w.intN(3) == 0 {
			w.driver.damageRecord()
		}
		time.Sleep(time.Duration(1+w.intN(5_000)) * time.Millisecond)
	}
}

func (w *world) runAgent(l *life) error {
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		if l.connected.Err() != nil {
			return nil, errCutOff
		}
		connect := w.cri.Dial
		if address == driverEndpoint {
			connect = w.driver.dial
		}
		conn, err := connect(ctx, network, address)
		if err == nil {
			context.AfterFunc(l.connected, func() { conn.Close() })
		}
		return conn, err
	}
	setup := func(_ context.Context, b *agent.Builder) error {
		b.AddComponent(pluginWatcher{w.driver, b.CSI})
		l.parts.Store(b)
		return nil
	}
	api := &rest.Config{Host: "http://api", Transport: apiConnection{w, l}}
	options := agent.Options{Unprivileged: true, NoLocalSockets: true, OfflineRecovery: w.recovers, Dial: dial, Setup: setup}
	node, err := agent.New(l.connected, w.config, api, options)
	if err != nil {
		return err
	}
	return node.Run(l.connected)
}

// jumpClock sets the wall clock back or forward by hours.
func (w *world) jumpClock() {
	jump := time.Duration(w.intN(2)*4-2) * time.Hour
	w.noteFault("the clock jumps by %v", jump)
	w.clockOffset.Add(int64(jump))
	// The fake clock itself can't jump, so what the runtime has stamped moves the other way.
	w.cri.ShiftTimes(-jump)
}
