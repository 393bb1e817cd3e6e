"""Preprocessing: from columns of ids to filtered, indexed and split matrices."""
