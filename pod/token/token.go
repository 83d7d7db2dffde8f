package token

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/go-logr/logr"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/nodeauth"
	"github.com/nodekit/nodekit/internal/wallclock"
)

const (
	defaultSeconds = 3600
	maxAge         = 24 * time.Hour
	// renewalSpread keeps tokens that were issued together from being renewed together.
	renewalSpread = 10 * time.Second
	// maxRequests keeps a crowd of new pods from filling the queue of the client's rate
	// limiter, in which their requests and everyone else's would time out.
	maxRequests = 64
)

var renewalBackOff = backoff.Policy{Initial: time.Second, Max: 30 * time.Second}

// Options configure a [Manager]. There are none yet.
type Options struct{}

// Manager holds pods' tokens. It is safe for concurrent use.
type Manager struct {
	client   corev1client.ServiceAccountsGetter
	renewals background.Group
	// turns has an element for each request in flight.
	turns chan struct{}

	mu        sync.Mutex
	pods      map[types.UID]map[request]*lease
	listeners []func(types.UID)
}

// request is all that distinguishes one token from another.
type request struct {
	pod            types.NamespacedName
	uid            types.UID
	serviceAccount string
	audience       string
	seconds        int64
}

// lease is the newest token for a request.
type lease struct {
	value   authenticationv1.TokenRequestStatus
	issued  wallclock.Instant
	life    time.Duration
	renewal *time.Timer
}

// dueAge is the age at which the token is to be renewed.
func (l *lease) dueAge() time.Duration { return min(l.life/5*4, maxAge) }

// New returns a manager with no tokens. With a nil client, as on a node without
// an API server, every request fails.
func New(client corev1client.ServiceAccountsGetter, _ Options) (*Manager, error) {
	return &Manager{client: client, turns: make(chan struct{}, maxRequests), pods: map[types.UID]map[request]*lease{}}, nil
}

// Run renews tokens until ctx ends, and then returns nil. Call it once.
func (m *Manager) Run(ctx context.Context) error {
	m.renewals.Go(func(ctx context.Context) { wallclock.OnJump(ctx, func() { m.reschedule(ctx) }) })
	m.renewals.Run(ctx)
	return nil
}

// reschedule sets every renewal anew. Timers stop while the machine is suspended, and
// tokens go on ageing.
func (m *Manager) reschedule(ctx context.Context) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, leases := range m.pods {
		for r, held := range leases {
			if held.renewal.Stop() {
				m.renewAfter(held.dueAge()-held.issued.Age(ctx), r, held, renewalBackOff.Initial)
			}
		}
	}
}

// OnChange adds a function that is called for a pod when one of its tokens has
// been replaced. The function must not block.
func (m *Manager) OnChange(listener func(pod types.UID)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listeners = append(m.listeners, listener)
}

// Token returns an unexpired token of the pod's service account that is valid
// only while the pod exists. Of the projection, it uses Audience (by default
// the API server's) and ExpirationSeconds (by default an hour).
func (m *Manager) Token(ctx context.Context, pod *v1.Pod, projection *v1.ServiceAccountTokenProjection) (string, error) {
	issued, err := m.Issue(ctx, pod, projection)
	return issued.Token, err
}

// Issue is [Manager.Token], with the time at which the API server says that the token expires.
func (m *Manager) Issue(ctx context.Context, pod *v1.Pod, projection *v1.ServiceAccountTokenProjection) (authenticationv1.TokenRequestStatus, error) {
	r := request{
		pod:            types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name},
		uid:            pod.UID,
		serviceAccount: pod.Spec.ServiceAccountName,
		audience:       projection.Audience,
		seconds:        ptr.Deref(projection.ExpirationSeconds, defaultSeconds),
	}
	m.mu.Lock()
	held := m.pods[r.uid][r]
	m.mu.Unlock()
	if held != nil && held.issued.Age(ctx) < held.life {
		return held.value, nil
	}

	fresh, err := nodeauth.Retry(ctx, nodeauth.TokenMayLag, func() (*lease, error) { return m.issue(ctx, r) })
	if err != nil {
		return authenticationv1.TokenRequestStatus{}, fmt.Errorf("failed to fetch a token for service account %q: %w", r.serviceAccount, err)
	}
	m.replace(r, held, fresh)
	return fresh.value, nil
}

// Forget drops a pod's tokens and ends their renewal. The pod's calls of Token
// must have returned.
func (m *Manager) Forget(pod types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, held := range m.pods[pod] {
		held.renewal.Stop()
	}
	delete(m.pods, pod)
}

func (m *Manager) issue(ctx context.Context, r request) (*lease, error) {
	if m.client == nil {
		return nil, errors.New("this node has no API server")
	}
	spec := authenticationv1.TokenRequestSpec{
		ExpirationSeconds: &r.seconds,
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: r.pod.Name, UID: r.uid},
	}
	if r.audience != "" {
		spec.Audiences = []string{r.audience}
	}
	select {
	case m.turns <- struct{}{}:
		defer func() { <-m.turns }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	ctx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	asked := wallclock.Now(ctx)
	reply, err := m.client.ServiceAccounts(r.pod.Namespace).CreateToken(ctx, r.serviceAccount, &authenticationv1.TokenRequest{Spec: spec}, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	// A server that grants less time than was asked for says so in the spec.
	life := time.Until(reply.Status.ExpirationTimestamp.Time)
	if granted := reply.Spec.ExpirationSeconds; granted != nil {
		life = time.Duration(*granted) * time.Second
	}
	if reply.Status.Token == "" || life <= 0 {
		return nil, errors.New("the API server returned an empty or expired token")
	}
	return &lease{value: reply.Status, issued: asked, life: life}, nil
}

// replace stores a fresh token in place of old, which may be nil, unless
// another call has replaced or forgotten old meanwhile.
func (m *Manager) replace(r request, old, fresh *lease) {
	m.mu.Lock()
	if m.pods[r.uid][r] != old {
		m.mu.Unlock()
		return
	}
	if m.pods[r.uid] == nil {
		m.pods[r.uid] = map[request]*lease{}
	}
	m.pods[r.uid][r] = fresh
	due := fresh.dueAge() - rand.N(renewalSpread)
	m.renewAfter(max(due, renewalBackOff.Initial), r, fresh, renewalBackOff.Initial)
	var listeners []func(types.UID)
	if old != nil {
		old.renewal.Stop()
		listeners = m.listeners
	}
	m.mu.Unlock()

	for _, listener := range listeners {
		listener(r.uid)
	}
}

// renewAfter schedules an attempt to renew held. The lock must be held.
func (m *Manager) renewAfter(delay time.Duration, r request, held *lease, retryDelay time.Duration) {
	held.renewal = m.renewals.After(delay, func(ctx context.Context) {
		fresh, err := m.issue(ctx, r)
		if err == nil {
			m.replace(r, held, fresh)
			return
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		if ctx.Err() == nil && m.pods[r.uid][r] == held {
			logr.FromContextOrDiscard(ctx).Error(err, "Can't renew a service-account token; still trying", "pod", r.pod, "timeLeft", held.life-held.issued.Age(ctx))
			m.renewAfter(backoff.Jitter(retryDelay), r, held, renewalBackOff.Next(retryDelay))
		}
	})
}
