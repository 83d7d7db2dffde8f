package token

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

var pod = &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "1"}, Spec: v1.PodSpec{ServiceAccountName: "robot"}}

// rig is a running manager and its API server, whose clock is a year slow.
type rig struct {
	corev1client.ServiceAccountInterface
	t       *testing.T
	manager *Manager

	mu         sync.Mutex
	failure    error
	delay      time.Duration
	maxSeconds int64
	attempts   int
	issued     []authenticationv1.TokenRequestSpec
	changes    int
}

func withRig(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, maxSeconds: 1 << 32}
		r.manager = newManager(t, r)
		r.manager.OnChange(func(types.UID) { r.locked(func() { r.changes++ }) })
		go r.manager.Run(t.Context()) //nolint:errcheck // It is always nil.
		test(t, r)
	})
}

func (r *rig) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (r *rig) ServiceAccounts(string) corev1client.ServiceAccountInterface { return r }

func (r *rig) CreateToken(_ context.Context, _ string, request *authenticationv1.TokenRequest, _ metav1.CreateOptions) (*authenticationv1.TokenRequest, error) {
	var delay time.Duration
	r.locked(func() { delay = r.delay })
	time.Sleep(delay)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.attempts++; r.failure != nil {
		return nil, r.failure
	}
	r.issued = append(r.issued, request.Spec)
	reply := request.DeepCopy()
	*reply.Spec.ExpirationSeconds = min(*reply.Spec.ExpirationSeconds, r.maxSeconds)
	reply.Status.Token = fmt.Sprint("token-", len(r.issued))
	reply.Status.ExpirationTimestamp.Time = time.Now().AddDate(-1, 0, 0)
	return reply, nil
}

func (r *rig) want(projection v1.ServiceAccountTokenProjection, token string, changes int) {
	r.t.Helper()
	synctest.Wait()
	r.locked(func() {
		if r.changes != changes {
			r.t.Errorf("%d changes were announced, want %d", r.changes, changes)
		}
	})
	if got, err := r.manager.Token(r.t.Context(), pod, &projection); got != token || err != nil {
		r.t.Errorf("Token = %q, %v; want %q", got, err, token)
	}
}

var plain v1.ServiceAccountTokenProjection

func TestTokensAreBoundAndShared(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.want(plain, "token-1", 0)
		r.want(v1.ServiceAccountTokenProjection{Path: "elsewhere", ExpirationSeconds: new(int64(3600))}, "token-1", 0)
		r.want(v1.ServiceAccountTokenProjection{Audience: "vault", ExpirationSeconds: new(int64(600))}, "token-2", 0)
		bound := &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: "web", UID: "1"}
		if diff := cmp.Diff([]authenticationv1.TokenRequestSpec{
			{BoundObjectRef: bound, ExpirationSeconds: new(int64(3600))},
			{BoundObjectRef: bound, ExpirationSeconds: new(int64(600)), Audiences: []string{"vault"}},
		}, r.issued); diff != "" {
			t.Errorf("requests (-want +got):\n%s", diff)
		}
	})
}

func TestRenewalComesAheadOfExpiry(t *testing.T) {
	for name, c := range map[string]struct {
		asked, granted int64
		due            time.Duration
	}{
		"at four fifths":      {3600, 3600, 48 * time.Minute},
		"of what was granted": {3600, 600, 8 * time.Minute},
		"or after a day":      {1e6, 1e6, 24 * time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				r.maxSeconds = c.granted
				projection := v1.ServiceAccountTokenProjection{ExpirationSeconds: &c.asked}
				r.want(projection, "token-1", 0)
				time.Sleep(c.due - renewalSpread)
				r.want(projection, "token-1", 0)
				time.Sleep(renewalSpread)
				r.want(projection, "token-2", 1)
				time.Sleep(c.due)
				r.want(projection, "token-3", 2)
			})
		})
	}
}

func TestOutage(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.want(plain, "token-1", 0)
		r.locked(func() { r.failure = errors.New("connection refused") })
		time.Sleep(time.Hour - time.Second)
		r.want(plain, "token-1", 0)
		r.locked(func() {
			if r.attempts < 10 || r.attempts > 40 {
				t.Errorf("%d attempts in twelve minutes", r.attempts)
			}
		})

		time.Sleep(time.Second)
		if token, err := r.manager.Token(t.Context(), pod, &plain); err == nil {
			t.Errorf("the expired %s is served", token)
		}
		r.locked(func() { r.failure = nil })
		time.Sleep(2 * renewalBackOff.Max)
		r.want(plain, "token-2", 1)
	})
}

func TestAuthorizerMayLag(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.failure = apierrors.NewForbidden(v1.Resource("serviceaccounts"), "robot", errors.New("no relationship"))
		if _, err := r.manager.Token(t.Context(), pod, &plain); !apierrors.IsForbidden(err) {
			t.Errorf("a lasting refusal gives the error %v", err)
		}
		time.AfterFunc(100*time.Millisecond, func() { r.locked(func() { r.failure = nil }) })
		r.want(plain, "token-1", 0)
	})
}

func TestForgetEndsRenewal(t *testing.T) {
	for name, c := range map[string]struct {
		after  time.Duration
		issued int
	}{"before a renewal": {time.Minute, 1}, "during one": {48 * time.Minute, 2}} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.want(plain, "token-1", 0)
				r.locked(func() { r.delay = 2 * renewalSpread })
				time.Sleep(c.after)
				r.manager.Forget(pod.UID)
				time.Sleep(24 * time.Hour)
				synctest.Wait()
				if len(r.issued) != c.issued || r.changes != 0 || len(r.manager.pods) != 0 {
					t.Errorf("%d tokens were issued, %d announced, and %d pods are remembered", len(r.issued), r.changes, len(r.manager.pods))
				}
			})
		})
	}
}

func TestNoAPIServer(t *testing.T) {
	if _, err := newManager(t, nil).Token(t.Context(), pod, &plain); err == nil || !strings.Contains(err.Error(), "no API server") {
		t.Errorf("the error is %v", err)
	}
}

func newManager(t *testing.T, client corev1client.ServiceAccountsGetter) *Manager {
	m, err := New(client, Options{})
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func TestCrowdOfPodsTakesTurns(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.delay = time.Second
		for i := range 3 * maxRequests {
			go func() {
				pod := pod.DeepCopy()
				pod.UID = types.UID(fmt.Sprint(i))
				if _, err := r.manager.Token(t.Context(), pod, &v1.ServiceAccountTokenProjection{}); err != nil {
					t.Error(err)
				}
			}()
		}
		for round := 1; round <= 3; round++ {
			time.Sleep(time.Second)
			synctest.Wait()
			r.locked(func() {
				if len(r.issued) != round*maxRequests {
					t.Errorf("after %d s, %d tokens were issued, want %d", round, len(r.issued), round*maxRequests)
				}
			})
		}
	})
}
