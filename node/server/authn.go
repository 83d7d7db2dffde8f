package server

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/asn1"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	authnv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	authnclient "k8s.io/client-go/kubernetes/typed/authentication/v1"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/ptr"
)

const (
	anonymousUser        = "system:anonymous"
	authenticatedGroup   = "system:authenticated"
	unauthenticatedGroup = "system:unauthenticated"

	reviewCacheSize = 1024
	reviewTimeout   = 10 * time.Second
)

// uidAttribute holds a user's UID in a certificate's subject.
var uidAttribute = asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 57683, 2}

type authenticator struct {
	clientCAs *reloaded[x509.CertPool] // nil if certificates are ignored
	tokens    bool                     // false if tokens are ignored
	anonymous bool

	reviews authnclient.TokenReviewInterface // nil without an API server
	ttl     time.Duration
	// Tokens are cached by hash. Bad ones are kept apart, so that they can't crowd out the good.
	accepted, rejected *cache.LRUExpireCache

	metrics *authnMetrics
}

func newAuthenticator(config kubeletconfig.KubeletAuthentication, api *rest.Config) (*authenticator, error) {
	a := &authenticator{
		tokens:    ptr.Deref(config.Webhook.Enabled, true),
		anonymous: ptr.Deref(config.Anonymous.Enabled, false),
		ttl:       cmp.Or(config.Webhook.CacheTTL.Duration, 2*time.Minute),
		accepted:  cache.NewLRUExpireCache(reviewCacheSize),
		rejected:  cache.NewLRUExpireCache(reviewCacheSize),
		metrics:   newAuthnMetrics(),
	}
	if api != nil {
		client, err := authnclient.NewForConfig(api)
		if err != nil {
			return nil, fmt.Errorf("a client for Options.API: %w", err)
		}
		a.reviews = client.TokenReviews()
	}
	if path := config.X509.ClientCAFile; path != "" {
		var err error
		a.clientCAs, err = newReloaded(func(files [][]byte) (*x509.CertPool, error) { return certutil.NewPoolFromBytes(files[0]) }, path)
		if err != nil {
			return nil, fmt.Errorf("authentication.x509.clientCAFile: %w", err)
		}
	}
	return a, nil
}

// authenticate returns who sent r. One good credential is enough. A sender with
// only bad ones is refused, even where one with none would be anonymous.
func (a *authenticator) authenticate(r *http.Request) (authnv1.UserInfo, error) {
	var failures []error
	if a.clientCAs != nil && r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		user, err := a.certificateUser(r.Context(), r.TLS.PeerCertificates)
		if err == nil {
			return withAuthenticatedGroup(user), nil
		}
		failures = append(failures, fmt.Errorf("client certificate: %w", err))
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if a.tokens && strings.EqualFold(scheme, "Bearer") && token != "" {
		user, err := a.tokenUser(r.Context(), token)
		if err == nil {
			return withAuthenticatedGroup(user), nil
		}
		failures = append(failures, fmt.Errorf("bearer token: %w", err))
	}
	if len(failures) == 0 && a.anonymous {
		return authnv1.UserInfo{Username: anonymousUser, Groups: []string{unauthenticatedGroup}}, nil
	}
	return authnv1.UserInfo{}, cmp.Or(errors.Join(failures...), errors.New("no credentials"))
}

// certificateUser runs for each request, because a connection may outlast the
// certificate or the trust in its issuer.
func (a *authenticator) certificateUser(ctx context.Context, chain []*x509.Certificate) (authnv1.UserInfo, error) {
	a.metrics.certificateLife.Observe(time.Until(chain[0].NotAfter).Seconds())
	intermediates := x509.NewCertPool()
	for _, certificate := range chain[1:] {
		intermediates.AddCert(certificate)
	}
	_, err := chain[0].Verify(x509.VerifyOptions{
		Roots:         a.clientCAs.get(ctx),
		Intermediates: intermediates,
		KeyUsages:     []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
	if err != nil {
		return authnv1.UserInfo{}, err
	}
	subject := chain[0].Subject
	if subject.CommonName == "" {
		return authnv1.UserInfo{}, errors.New("it has no common name")
	}
	user := authnv1.UserInfo{Username: subject.CommonName, Groups: subject.Organization}
	for _, attribute := range subject.Names {
		if attribute.Type.Equal(uidAttribute) {
			user.UID, _ = attribute.Value.(string)
		}
	}
	return user, nil
}

var errBadToken = errors.New("the API server does not accept it")

func (a *authenticator) tokenUser(ctx context.Context, token string) (authnv1.UserInfo, error) {
	if a.reviews == nil {
		return authnv1.UserInfo{}, errors.New("there is no API server to review it")
	}
	key, began := sha256.Sum256([]byte(token)), time.Now()
	if user, ok := a.accepted.Get(key); ok {
		a.metrics.countLookup("hit", began)
		return user.(authnv1.UserInfo), nil
	}
	if _, ok := a.rejected.Get(key); ok {
		a.metrics.countLookup("hit", began)
		return authnv1.UserInfo{}, errBadToken
	}
	defer a.metrics.countLookup("miss", began)
	endReview := a.metrics.beginReview()
	review, err := retryReview(ctx, func(ctx context.Context) (*authnv1.TokenReview, error) {
		return a.reviews.Create(ctx, &authnv1.TokenReview{Spec: authnv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
	})
	endReview(err)
	if err != nil {
		return authnv1.UserInfo{}, err
	}
	// The error may be an authenticator's own, such as a webhook that is down, so it is not kept.
	if !review.Status.Authenticated && review.Status.Error != "" {
		return authnv1.UserInfo{}, fmt.Errorf("%w: %s", errBadToken, review.Status.Error)
	}
	if !review.Status.Authenticated {
		a.rejected.Add(key, struct{}{}, a.ttl)
		return authnv1.UserInfo{}, errBadToken
	}
	a.accepted.Add(key, review.Status.User, a.ttl)
	return review.Status.User, nil
}

func withAuthenticatedGroup(user authnv1.UserInfo) authnv1.UserInfo {
	if user.Username != anonymousUser && !slices.Contains(user.Groups, authenticatedGroup) && !slices.Contains(user.Groups, unauthenticatedGroup) {
		user.Groups = append(slices.Clip(user.Groups), authenticatedGroup)
	}
	return user
}
