package csrclient

import (
	"crypto/tls"
	"errors"

	"github.com/go-logr/logr"
	"k8s.io/client-go/util/certificate"
)

// IgnoreDamage returns a store in which a damaged certificate is a missing one. A manager
// then requests another, where it would refuse to start.
func IgnoreDamage(log logr.Logger, files certificate.Store) certificate.Store {
	return lenientStore{files, log}
}

type lenientStore struct {
	certificate.Store
	log logr.Logger
}

func (s lenientStore) Current() (*tls.Certificate, error) {
	cert, err := s.Store.Current()
	if _, missing := errors.AsType[*certificate.NoCertKeyError](err); err != nil && !missing {
		s.log.Error(err, "Ignoring a stored certificate")
		return nil, new(certificate.NoCertKeyError(err.Error()))
	}
	return cert, err
}
